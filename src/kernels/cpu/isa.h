#pragma once

#include <string_view>
#include <vector>

#include "kernels/cpu/kernel_table.h"
#include "symfuse/dtype.h"

namespace symfuse::detail {

/// The tables that this CPU can run, the fastest last.
std::vector<const KernelTable*> runnable_kernels();

/// The fastest table up to `cap`, a value of SYMFUSE_ISA. A cap for another architecture leaves only the portable one.
const KernelTable& select_kernels(std::string_view cap);

/// `type` is fp32, fp16 or bf16.
inline const FloatKernels& kernels_for(const KernelTable& table, DType type) {
  return table.floats[static_cast<int>(type)];
}

}  // namespace symfuse::detail
