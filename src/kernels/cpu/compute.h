#pragma once

#include "base/thread_pool.h"
#include "base/trace.h"
#include "kernels/cpu/kernel_table.h"

namespace symfuse::detail {

/// All that computing on a CPU needs of a PE.
struct Compute {
  const KernelTable& kernels;
  ThreadPool& pool;
  Trace* trace = nullptr;
};

}  // namespace symfuse::detail
