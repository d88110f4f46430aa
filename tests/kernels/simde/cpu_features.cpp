// Replaces the library's own: a CPU whose fastest instruction set is the emulated AVX-512.

#include "kernels/cpu/isa.h"

std::vector<const symfuse::detail::KernelTable*> symfuse::detail::runnable_kernels() { return {&kAvx512Kernels}; }
