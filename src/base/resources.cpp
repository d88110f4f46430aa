#include "base/resources.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <vector>

#include <climits>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

/// The number that starts the file. "max" and a missing file give none.
std::optional<int64_t> read_number(const std::string& path) {
  int64_t value = 0;
  return std::ifstream(path) >> value ? std::optional(value) : std::nullopt;
}

/// The number after `key` in a file of "key value" lines.
std::optional<int64_t> read_field(const std::string& path, std::string_view key) {
  std::ifstream file(path);
  std::string name;
  for (int64_t value = 0; file >> name >> value; file.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (name == key) return value;
  }
  return std::nullopt;
}

/// The folders of this process's control group for `controller`, and of its ancestors, in versions 1 and 2. Inside a
/// container only some of them exist.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    const bool unified = controllers.empty();
    if (!unified && fmt::format(",{},", controllers).find(fmt::format(",{},", controller)) == std::string::npos)
      continue;
    for (std::size_t end = path.size(); end != std::string::npos; end = end == 0 ? -1 : path.rfind('/', end - 1)) {
      folders.push_back(fmt::format("{}/sys/fs/cgroup/{}{}/", root, unified ? "" : controller, path.substr(0, end)));
    }
  }
  return folders;
}

std::optional<double> quota_of(const std::string& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder + "cpu.max") >> quota >> period)) {
    quota = read_number(folder + "cpu.cfs_quota_us").value_or(0);
    period = read_number(folder + "cpu.cfs_period_us").value_or(0);
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<double>(quota) / static_cast<double>(period);
}

std::optional<int64_t> memory_left_in(const std::string& folder) {
  struct Files {
    const char* limit;
    const char* usage;
    std::string stat_prefix;
  };
  for (const Files& files :
       {Files{"memory.max", "memory.current", ""}, Files{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}}) {
    const std::optional<int64_t> limit = read_number(folder + files.limit);
    if (!limit) continue;
    int64_t used = read_number(folder + files.usage).value_or(0);
    for (const char* cache : {"active_file", "inactive_file"}) {
      used -= read_field(folder + "memory.stat", files.stat_prefix + cache).value_or(0);
    }
    return *limit - std::clamp<int64_t>(used, 0, *limit);
  }
  return std::nullopt;
}

}  // namespace

std::optional<double> cpu_quota(const std::string& root) {
  std::optional<double> least;
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    if (const std::optional<double> quota = quota_of(folder)) least = std::min(*quota, least.value_or(*quota));
  }
  return least;
}

int64_t available_memory(const std::string& root) {
  const std::optional<int64_t> kibibytes = read_field(root + "/proc/meminfo", "MemAvailable:");
  int64_t least = kibibytes ? *kibibytes * kKiB : std::numeric_limits<int64_t>::max();
  for (const std::string& folder : cgroup_folders(root, "memory")) {
    least = std::min(least, memory_left_in(folder).value_or(least));
  }
  return least;
}

void check_memory(std::string_view purpose, int64_t bytes, int copies) {
  if (bytes <= 4 * kMiB / copies) return;  // Not worth reading a dozen files for.
  const int64_t available = available_memory();
  if (bytes <= available / copies) return;
  fail(ErrorCode::kOutOfMemory, "out of memory: {} needs {} bytes ({}){}, and {} is available", purpose, bytes,
       format_bytes(static_cast<double>(bytes)), copies > 1 ? fmt::format(" on each of {} PEs", copies) : "",
       format_bytes(static_cast<double>(available)));
}

void check_descriptors(std::string_view purpose, int64_t count) {
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  int64_t free = 0;
  // A process gets the numbers below its limit, and the highest are the last to be taken.
  for (auto file = static_cast<int>(std::min<rlim_t>(files.rlim_cur, INT_MAX)); file-- > 0 && free < count;)
    free += ::fcntl(file, F_GETFD) < 0 ? 1 : 0;
  if (free == count) return;
  fail(ErrorCode::kSystem, "{} needs {} file descriptors, and the limit (ulimit -n) of {} leaves {}", purpose, count,
       files.rlim_cur, free);
}

std::string format_bytes(double bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  std::size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{:.4g} {}", bytes, kUnits[unit]);
}

}  // namespace symfuse::detail
