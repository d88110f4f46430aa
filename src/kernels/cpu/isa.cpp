#include "kernels/cpu/isa.h"

#include <algorithm>
#include <array>

namespace symfuse::detail {
namespace {

/// Each includes those before it.
constexpr std::array<std::string_view, 4> kX86 = {"avx2", "avx512", "avx512bf16", "amx"};

bool is_allowed(std::string_view isa, std::string_view cap) {
  if (cap == "auto") return isa != "amx";
  const auto* const highest = std::ranges::find(kX86, cap);
  return isa == cap || (highest != kX86.end() && std::ranges::find(kX86, isa) < highest);
}

}  // namespace

const KernelTable& select_kernels(std::string_view cap) {
  const KernelTable* chosen = &kPortableKernels;
  for (const KernelTable* table : runnable_kernels()) {
    if (is_allowed(table->isa, cap)) chosen = table;
  }
  enable_kernels(*chosen);
  return *chosen;
}

#if defined(__x86_64__)

constexpr int kBf16Index = static_cast<int>(DType::kBFloat16);

const KernelTable& avx512_bf16_kernels() {
  static const KernelTable table = [] {
    KernelTable kernels = kAvx512Kernels;
    kernels.isa = "avx512bf16";
    kernels.floats[kBf16Index].gemm[kBf16Index] = kAvx512Bf16Gemm;
    kernels.floats[kBf16Index].coded = &kAvx512Bf16Coded;
    return kernels;
  }();
  return table;
}

const KernelTable& amx_kernels() {
  static const KernelTable table = [] {
    KernelTable kernels = avx512_bf16_kernels();
    kernels.isa = "amx";
    kernels.floats[kBf16Index].gemm[kBf16Index] = kAmxBf16Gemm;
    // Integer sums are exact, so a few rows may keep the vector kernels, which read several panels at once.
    kernels.int8_gemm = kAmxInt8Gemm;
    std::copy_n(kAvx512Kernels.int8_gemm.tile, GemmKernel::kMaxRows - 1, kernels.int8_gemm.tile);
    std::copy_n(kAvx512Kernels.int8_gemm.wide, GemmKernel::kMaxRows - 1, kernels.int8_gemm.wide);
    return kernels;
  }();
  return table;
}

#endif

}  // namespace symfuse::detail
