#include "job/thread_flags.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <vector>

#include <fmt/core.h>

namespace symfuse::llama {
namespace {

constexpr const char* kNumaVariable = "LLAMA_ARG_NUMA";

/// `name` is a flag without its leading dashes. The masks and ranges exist for batches and for the draft model too.
bool places_threads(std::string name) {
  constexpr std::string_view kNames[] = {"numa", "C", "Cb", "Cd", "Cbd", "Cr", "Crb", "Crd", "Crbd"};
  std::ranges::replace(name, '_', '-');  // llama.cpp takes either.
  if (name.starts_with("spec-draft-")) name.erase(0, std::string_view("spec-draft-").size());
  return std::ranges::count(kNames, name) > 0 || name.starts_with("cpu-mask") || name.starts_with("cpu-range");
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

/// A key is a flag or its variable. Only the sections "*" and "default", with which a file starts, apply to a program.
std::optional<std::string> key_that_places_threads(const std::string& path) {
  std::string text;
  std::getline(std::ifstream(path), text, '\0');
  std::ranges::replace(text, '\r', '\n');  // For llama.cpp, either ends a line.
  std::istringstream lines(text);
  bool applies = true;
  for (std::string line; std::getline(lines, line);) {
    std::erase_if(line, [](char letter) { return letter == ' ' || letter == '\t'; });
    if (line.starts_with('[')) applies = line.starts_with("[*]") || line.starts_with("[default]");
    std::string key = line.substr(0, line.find('='));
    if (applies && (key == kNumaVariable || places_threads(key))) return key;
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> setting_that_places_threads(std::span<const std::string> words) {
  for (const std::string& word : words) {
    if (word.starts_with('-') && places_threads(word.substr(word.starts_with("--") ? 2 : 1))) return word;
  }
  if (std::getenv(kNumaVariable) != nullptr) return kNumaVariable;
  for (const std::string& path : config_files()) {
    if (const std::optional<std::string> key = key_that_places_threads(path))
      return fmt::format("{} in {}", *key, path);
  }
  return std::nullopt;
}

}  // namespace symfuse::llama
