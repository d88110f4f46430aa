#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/arithmetic.h"
#include "base/function_ref.h"

namespace symfuse::detail {

/// The tightest CPU quota of this process's control groups, in cores. Tests pass a `root` that holds a mock of /proc
/// and /sys.
std::optional<double> cpu_quota(const std::string& root = "");

/// What this process can still commit before the system would kill or throttle it: the least that the machine and its
/// control groups have left. Page cache counts as free, unless it has yet to be written to its file.
int64_t available_memory(const std::string& root = "");

/// Says that this many PEs draw on the machine's memory, and may all ask for some at the same moment.
void expect_pes_on_this_machine(int pes);

/// Whether `bytes` would fit even if every PE took several times as much meanwhile. Only then is it safe to map them
/// now and touch them later, since memory that has not been touched still shows as available.
bool is_memory_ample(int64_t bytes);

/// Throws kOutOfMemory unless `bytes` fit `copies` times. Linux would grant them, and kill a process on first touch.
void check_memory(std::string_view purpose, int64_t bytes, int copies = 1);

/// Has `commit` touch `bytes`, in steps of 4 MiB. Before each it throws kOutOfMemory unless the
/// rest still fits, so PEs that have all seen the same free memory notice each other before it runs out.
void commit_memory(std::string_view purpose, int64_t bytes, FunctionRef<void(Range)> commit);

/// Throws kSystem unless this process may open `count` more files.
void check_descriptors(std::string_view purpose, int64_t count);

/// "1.5 GiB".
std::string format_bytes(double bytes);

}  // namespace symfuse::detail
