#include "base/resources.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <fstream>
#include <limits>
#include <map>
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

using Fields = std::map<std::string, int64_t>;

/// A file of "key value" lines.
Fields read_fields(const std::string& path) {
  Fields fields;
  std::ifstream file(path);
  std::string name;
  for (int64_t value = 0; file >> name >> value; file.ignore(std::numeric_limits<std::streamsize>::max(), '\n'))
    fields.emplace(name, value);
  return fields;
}

std::optional<int64_t> field(const Fields& fields, const char* key) {
  const auto entry = fields.find(key);
  return entry != fields.end() ? std::optional(entry->second) : std::nullopt;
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

/// What a version of control groups calls its memory's files, and the fields of memory.stat.
struct MemoryFiles {
  const char* usage;
  const char* limit;
  std::array<const char*, 2> cache;
  std::array<const char*, 2> unwritten;  ///< Part of `cache`, and not free until a disk has taken it.
};

constexpr std::array<MemoryFiles, 2> kMemoryFiles = {{
    {"memory.current", "memory.max", {"active_file", "inactive_file"}, {"file_dirty", "file_writeback"}},
    {"memory.usage_in_bytes",
     "memory.limit_in_bytes",
     {"total_active_file", "total_inactive_file"},
     {"total_dirty", "total_writeback"}},
}};

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

int64_t memory_left_in(const std::string& folder) {
  // Beyond this limit the kernel does not kill a process, but stalls it for as long as nothing can be reclaimed.
  const int64_t high = read_number(folder + "memory.high").value_or(kUnlimited);
  for (const MemoryFiles& files : kMemoryFiles) {
    int64_t limit = std::min(high, read_number(folder + files.limit).value_or(kUnlimited));
    if (limit == kUnlimited) continue;
    const Fields stat = read_fields(folder + "memory.stat");
    // Version 1 also shows the limit of the ancestors that a container hides.
    limit = std::min(limit, field(stat, "hierarchical_memory_limit").value_or(limit));
    int64_t droppable = 0;
    for (const char* name : files.cache) droppable += field(stat, name).value_or(0);
    for (const char* name : files.unwritten) droppable -= field(stat, name).value_or(0);
    const int64_t used = read_number(folder + files.usage).value_or(0) - std::max<int64_t>(droppable, 0);
    return limit - std::clamp<int64_t>(used, 0, limit);
  }
  return kUnlimited;
}

/// A process takes this much between two looks at the memory, since a look reads a dozen files.
constexpr int64_t kUncheckedBytes = 4 * kMiB;
constinit std::atomic<int64_t> unchecked_bytes{0};
constinit std::atomic<int> pes_on_this_machine{1};

/// What may be taken now. The rest is for what each PE takes unchecked, and for code, stacks and page tables, without
/// which the kernel would kill a process although its last request had fitted.
int64_t spare_memory() {
  unchecked_bytes = 0;
  return std::max<int64_t>(available_memory() - (2 + pes_on_this_machine) * kUncheckedBytes, 0);
}

[[noreturn]] void refuse_memory(std::string_view purpose, int64_t bytes, int copies, int64_t spare) {
  fail(ErrorCode::kOutOfMemory, "out of memory: {} needs {} bytes ({}){}, and {} is available", purpose, bytes,
       format_bytes(static_cast<double>(bytes)), copies > 1 ? fmt::format(" on each of {} PEs", copies) : "",
       format_bytes(static_cast<double>(spare)));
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
  const std::optional<int64_t> kibibytes = field(read_fields(root + "/proc/meminfo"), "MemAvailable:");
  int64_t least = kibibytes ? *kibibytes * kKiB : kUnlimited;
  for (const std::string& folder : cgroup_folders(root, "memory")) least = std::min(least, memory_left_in(folder));
  return least;
}

void expect_pes_on_this_machine(int pes) {
  for (int known = pes_on_this_machine; known < pes && !pes_on_this_machine.compare_exchange_weak(known, pes);) {
  }
}

bool is_memory_ample(int64_t bytes) {
  constexpr int64_t kMappedAtOnce = 8;  // A layer maps all its matrices, or its buffers, before it touches any.
  if (bytes <= kUncheckedBytes && unchecked_bytes.fetch_add(bytes) + bytes <= kUncheckedBytes) return true;
  return bytes <= spare_memory() / (kMappedAtOnce * pes_on_this_machine);
}

void check_memory(std::string_view purpose, int64_t bytes, int copies) {
  if (bytes <= kUncheckedBytes / copies) return;  // The memory is counted when it is mapped.
  if (const int64_t spare = spare_memory(); bytes > spare / copies) refuse_memory(purpose, bytes, copies, spare);
}

void commit_memory(std::string_view purpose, int64_t bytes, FunctionRef<void(Range)> commit) {
  // No step is larger than what is kept back for each PE, since the others may take all the rest while it is under way.
  for (int64_t done = 0; done < bytes; done += kUncheckedBytes) {
    if (const int64_t spare = spare_memory(); bytes - done > spare) refuse_memory(purpose, bytes, 1, done + spare);
    commit(Range{0, bytes}.part(done, kUncheckedBytes));
  }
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
