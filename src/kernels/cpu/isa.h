#pragma once

#include <string_view>
#include <vector>

#include "kernels/cpu/kernel_table.h"
#include "symfuse/dtype.h"

namespace symfuse::detail {

/// The tables that this CPU can run, the fastest last.
std::vector<const KernelTable*> runnable_kernels();

/// Asks the operating system for what `table` needs, before its first use. Throws if that is refused.
void enable_kernels(const KernelTable& table);

/// The fastest table up to `cap`, a value of SYMFUSE_ISA, enabled. A cap for another architecture leaves only the
/// portable one. AMX has never run on its hardware, so "auto" stops short of it.
const KernelTable& select_kernels(std::string_view cap);

// On x86-64: AVX-512's table, with the kernels of these extensions in it.
const KernelTable& avx512_bf16_kernels();
const KernelTable& amx_kernels();

/// `type` is fp32, fp16 or bf16.
inline const FloatKernels& kernels_for(const KernelTable& table, DType type) {
  return table.floats[static_cast<int>(type)];
}

}  // namespace symfuse::detail
