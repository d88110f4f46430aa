#include "job/program_settings.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include <fmt/core.h>

namespace symfuse::llama {
namespace {

constexpr std::string_view kVariablePrefix = "LLAMA_ARG_";

struct Setting {
  std::string key;  ///< A flag, a variable, or the key of a line.
  std::string value;
  std::string file{};

  /// As a flag without its leading dashes. llama.cpp also takes underscores, and a variable's name as a key.
  std::string name() const {
    std::string flag = key.substr(std::min(key.find_first_not_of('-'), key.size()));
    if (flag.starts_with(kVariablePrefix)) {
      flag.erase(0, kVariablePrefix.size());
      std::ranges::transform(flag, flag.begin(), [](unsigned char letter) { return std::tolower(letter); });
    }
    std::ranges::replace(flag, '_', '-');
    return flag;
  }

  std::string in_file() const { return file.empty() ? "" : " in " + file; }
};

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

std::vector<std::string> config_files() {
  std::vector<std::string> files = {"/etc/llama.cpp/config.ini"};
  if (const char* const folder = std::getenv("XDG_CONFIG_HOME"); folder != nullptr && *folder != '\0') {
    files.push_back(fmt::format("{}/llama.cpp/config.ini", folder));
  } else if (const char* const home = std::getenv("HOME")) {
    files.push_back(fmt::format("{}/.config/llama.cpp/config.ini", home));
  }
  return files;
}

/// `text` is "key=value".
Setting setting_in(std::string_view text, std::string file = {}) {
  const std::string_view key = text.substr(0, text.find('='));
  return {std::string(key), std::string(text.substr(std::min(key.size() + 1, text.size()))), std::move(file)};
}

/// Only the sections "*" and "default", with which a file starts, apply to a program.
void add_lines_of(const std::string& path, std::vector<Setting>& settings) {
  std::string text;
  std::getline(std::ifstream(path), text, '\0');
  std::ranges::replace(text, '\r', '\n');  // For llama.cpp, either ends a line.
  std::istringstream lines(text);
  bool applies = true;
  for (std::string line; std::getline(lines, line);) {
    std::erase_if(line, [](char letter) { return letter == ' ' || letter == '\t'; });
    if (line.starts_with('[')) applies = line.starts_with("[*]") || line.starts_with("[default]");
    if (applies) settings.push_back(setting_in(line.substr(0, line.find_first_of(";#")), path));
  }
}

/// A flag's value is whatever word follows it.
std::vector<Setting> all_settings(std::span<const std::string> words) {
  std::vector<Setting> settings;
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (words[i].starts_with('-')) settings.push_back({words[i], i + 1 < words.size() ? words[i + 1] : ""});
  }
  for (char** each = environ; *each != nullptr; ++each) {
    if (std::string_view(*each).starts_with(kVariablePrefix)) settings.push_back(setting_in(*each));
  }
  for (const std::string& path : config_files()) add_lines_of(path, settings);
  return settings;
}

/// The masks and ranges exist for batches and for the draft model too.
bool places_threads(const Setting& setting) {
  std::string name = setting.name();
  if (name.starts_with("spec-draft-")) name.erase(0, std::string_view("spec-draft-").size());
  return is_among(name, {"numa", "C", "Cb", "Cd", "Cbd", "Cr", "Crb", "Crd", "Crbd"}) || name.starts_with("cpu-mask") ||
         name.starts_with("cpu-range");
}

/// Whether a GGUF file has an architecture with ALiBi, with uses of the cache that symfuse does not know, or with
/// RWKV's recurrence. That name is its first entry: a key, the type 8, and a string behind its 64-bit length.
bool has_unshared_layers(const std::string& path) {
  constexpr std::string_view kEntry{"general.architecture\x08\0\0\0", 24};
  std::string head(256, '\0');
  if (std::error_code ignored; std::filesystem::is_regular_file(path, ignored))
    std::ifstream(path, std::ios::binary).read(head.data(), std::ssize(head));
  const std::size_t entry = head.find(kEntry);
  if (entry > 128) return false;
  const std::size_t length = static_cast<unsigned char>(head[entry + kEntry.size()]);
  return is_among(head.substr(entry + kEntry.size() + 8, length),
                  {"bloom", "mpt", "refact", "jais", "deepseek4", "deepseek41", "qwen4exp", "glm5-next", "inkling2",
                   "inkling2_loop", "rwkv6", "rwkv6qwen2", "rwkv7", "arwkv7"});
}

bool leaves_work_unshared(const Setting& setting) {
  const std::string name = setting.name();
  const std::string& value = setting.value;
  const bool is_off = is_among(value, {"off", "disabled", "false", "0"});
  if (is_among(name, {"nkvo", "no-kv-offload"})) return !is_off;
  if (is_among(name, {"fa", "flash-attn", "kvo", "kv-offload", "ngl", "gpu-layers", "n-gpu-layers"})) return is_off;
  if (is_among(name, {"dev", "device"})) return value == "none";
  if (is_among(name, {"ctk", "ctv", "cache-type-k", "cache-type-v"}))
    return is_among(value, {"f32", "q4_1", "q5_0", "q5_1", "iq4_nl"});
  return is_among(name, {"m", "model"}) && has_unshared_layers(value);
}

bool caches_experts(const Setting& setting) {
  return setting.name() == "moe-cache-mib" && std::strtol(setting.value.c_str(), nullptr, 10) > 0;
}

bool splits_tensors(const Setting& setting) {
  return is_among(setting.name(), {"sm", "split-mode"}) && setting.value.find("tensor") != std::string::npos;
}

/// People give these when the layers are on a GPU.
bool speaks_of_a_gpu(const Setting& setting) {
  return is_among(setting.name(), {"cmoe", "cpu-moe", "ncmoe", "n-cpu-moe", "ot", "override-tensor", "rpc"});
}

/// llama-bench takes lists of values.
DeviceSettings device_settings_in(std::span<const Setting> settings) {
  DeviceSettings found;
  bool names_devices = false;
  for (const Setting& setting : settings) {
    const std::string name = setting.name();
    const auto has = [&](std::string_view word) { return setting.value.find(word) != std::string::npos; };
    names_devices |= is_among(name, {"dev", "device"}) && !has("auto");
    found.name_symfuse |= (name.starts_with("dev") || name.ends_with("device")) && has("SYMFUSE");
    found.split_tensors_over_all |= splits_tensors(setting);
    found.cache_experts |= caches_experts(setting);
  }
  found.split_tensors_over_all &= !names_devices;
  return found;
}

}  // namespace

std::optional<std::string> setting_that_places_threads(std::span<const std::string> words) {
  for (const Setting& setting : all_settings(words)) {
    if (places_threads(setting)) return setting.key + setting.in_file();
  }
  return std::nullopt;
}

std::optional<std::string> setting_that_leaves_work_unshared(std::span<const std::string> words) {
  const std::vector<Setting> settings = all_settings(words);
  const bool has_attention = std::ranges::none_of(settings, speaks_of_a_gpu);
  const bool is_passed_over = device_settings_in(settings).split_tensors_over_all;
  for (const Setting& setting : settings) {
    if (!caches_experts(setting) && !(is_passed_over && splits_tensors(setting)) &&
        !(has_attention && leaves_work_unshared(setting)))
      continue;
    const bool shows_value = !is_among(setting.key, {"-nkvo", "--no-kv-offload"});
    return (shows_value ? fmt::format("{} {}", setting.key, setting.value) : setting.key) + setting.in_file();
  }
  return std::nullopt;
}

DeviceSettings device_settings(std::span<const std::string> words) { return device_settings_in(all_settings(words)); }

}  // namespace symfuse::llama
