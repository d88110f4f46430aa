#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "base/arithmetic.h"
#include "base/function_ref.h"
#include "base/thread_pool.h"
#include "kernels/cpu/kernel_table.h"
#include "symfuse/team.h"

namespace symfuse::detail {

class Job;

/// Uninitialized memory that starts on a cache line: within the object if it is small, else on the heap.
class LocalBuffer {
 public:
  explicit LocalBuffer(int64_t bytes);
  LocalBuffer(const LocalBuffer&) = delete;
  LocalBuffer& operator=(const LocalBuffer&) = delete;

  std::byte* data() { return heap_ ? heap_[0].bytes : local_; }

 private:
  struct alignas(kCacheLine) Line {
    std::byte bytes[kCacheLine];
  };

  alignas(kCacheLine) std::byte local_[32 * kKiB];
  std::unique_ptr<Line[]> heap_;
};

/// Where an operator that needs no other PE runs: on a team's threads, or on the calling thread alone.
class Executor {
 public:
  using Body = FunctionRef<void(Range items, std::byte* scratch)>;

  /// Fewer elements than this take less time than it does to hand them to another thread.
  static constexpr int64_t kGrainElements = 8192;

  explicit Executor(const std::optional<Team>& team);

  const KernelTable& kernels() const { return *kernels_; }
  int threads() const { return pool_ != nullptr ? pool_->threads() : 1; }

  /// Runs `body` over `count` items that have about `elements` each, with `scratch_bytes` of memory for each call.
  void run(int64_t count, int64_t elements, int64_t scratch_bytes, Body body) const;

 private:
  const KernelTable* kernels_;
  ThreadPool* pool_ = nullptr;
  const Job* job_ = nullptr;
};

}  // namespace symfuse::detail
