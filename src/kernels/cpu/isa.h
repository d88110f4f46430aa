#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/cpu/kernel_table.h"
#include "symfuse/dtype.h"

namespace symfuse::detail {

/// The tables that this CPU can run, the fastest last.
std::vector<const KernelTable*> runnable_kernels();

/// Asks the operating system for what `table` needs, before its first use. Throws if that is refused.
void enable_kernels(const KernelTable& table);

/// Instruction sets, with a bit for each that means the same on every architecture.
using IsaSet = std::uint32_t;

/// Those that this CPU can run, up to `cap`, a value of SYMFUSE_ISA. The portable one is always among them, and is all
/// that a cap for another architecture leaves. AMX has never run on its hardware, so "auto" stops short of it.
IsaSet usable_isas(std::string_view cap);

/// The fastest table of `isas` that this CPU can run, enabled.
const KernelTable& select_kernels(IsaSet isas);
inline const KernelTable& select_kernels(std::string_view cap) { return select_kernels(usable_isas(cap)); }

// On x86-64: AVX2's or AVX-512's table, with the kernels of these extensions in it.
const KernelTable& avx_vnni_kernels();
const KernelTable& avx512_bf16_kernels();
const KernelTable& amx_kernels();

/// `type` is fp32, fp16 or bf16.
inline const FloatKernels& kernels_for(const KernelTable& table, DType type) {
  return table.floats[static_cast<int>(type)];
}

}  // namespace symfuse::detail
