// Replaces the library's own: a CPU that has the emulated instruction sets, and no others.

#include "kernels/cpu/isa.h"

namespace symfuse::detail {

std::vector<const KernelTable*> runnable_kernels() { return {&kAvx512Kernels, &avx512_bf16_kernels(), &amx_kernels()}; }

void enable_kernels(const KernelTable& /*table*/) {}

}  // namespace symfuse::detail
