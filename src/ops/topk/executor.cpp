#include "ops/topk/executor.h"

#include <new>

#include "base/errors.h"
#include "base/float_mode.h"
#include "base/settings.h"
#include "kernels/cpu/isa.h"
#include "runtime/group.h"

namespace symfuse::detail {
namespace {

/// Chosen once, since asking the CPU for its features can take longer than a whole call.
const KernelTable& default_kernels() {
  static const KernelTable& kernels = select_kernels(read_tuning({}).isa);
  return kernels;
}

}  // namespace

LocalBuffer::LocalBuffer(int64_t bytes) {
  if (bytes <= int64_t{sizeof local_}) return;
  heap_.reset(new (std::nothrow) Line[ceil_div(bytes, kCacheLine)]);
  if (!heap_) fail(ErrorCode::kOutOfMemory, "cannot allocate {} bytes of scratch memory", bytes);
}

Executor::Executor(const std::optional<Team>& team) {
  if (!team) {
    kernels_ = &default_kernels();
    return;
  }
  const Group& group = Group::of(*team);
  group.check_usable();
  kernels_ = &group.job().kernels();
  pool_ = &group.job().pool();
  job_ = &group.job();
}

void Executor::run(int64_t count, int64_t elements, int64_t scratch_bytes, Body body) const {
  const auto with_own_scratch = [&](Range items, std::byte*) {
    LocalBuffer scratch(scratch_bytes);
    body(items, scratch.data());
  };
  const StandardFloatMode mode;
  if (pool_ == nullptr) return with_own_scratch({0, count}, nullptr);
  const bool fits = scratch_bytes <= ThreadPool::kScratchBytes;
  const Interruptible interruptible = job_->interruptible();
  // A loop takes some tens of milliseconds at most, and the user may interrupt between two.
  const int64_t step = pool_->threads() * ceil_div(int64_t{1} << 24, elements);
  for (int64_t first = 0; first < count; first += step) {
    if (first > 0) Interruptible::poll();
    pool_->parallel_ranges(std::min(step, count - first), ceil_div(kGrainElements, elements),
                           [&](Range items, std::byte* scratch) {
                             items.first += first;
                             fits ? body(items, scratch) : with_own_scratch(items, scratch);
                           });
  }
}

}  // namespace symfuse::detail
