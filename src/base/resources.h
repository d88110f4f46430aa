#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/arithmetic.h"

namespace symfuse::detail {

/// The tightest CPU quota of this process's control groups, in cores. Tests pass a `root` that holds a mock of /proc
/// and /sys.
std::optional<double> cpu_quota(const std::string& root = "");

/// What this process can still commit: the least that the machine and its control groups have left, counting page
/// cache as free.
int64_t available_memory(const std::string& root = "");

/// Throws kOutOfMemory unless `bytes` fit `copies` times. Linux would grant them, and kill a process on first touch.
void check_memory(std::string_view purpose, int64_t bytes, int copies = 1);

/// Throws kSystem unless this process may open `count` more files.
void check_descriptors(std::string_view purpose, int64_t count);

/// "1.5 GiB".
std::string format_bytes(double bytes);

}  // namespace symfuse::detail
