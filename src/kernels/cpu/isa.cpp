#include "kernels/cpu/isa.h"

#include <algorithm>
#include <array>

namespace symfuse::detail {
namespace {

/// As a cap, each of x86-64's allows those before it.
constexpr std::array<std::string_view, 7> kIsas = {"portable",   "avx2", "avxvnni", "avx512",
                                                   "avx512bf16", "amx",  "neon"};

IsaSet bit_of(std::string_view isa) { return IsaSet{1} << (std::ranges::find(kIsas, isa) - kIsas.begin()); }

IsaSet allowed_by(std::string_view cap) {
  if (cap == "auto") return ~bit_of("amx");
  return cap == "neon" ? bit_of("portable") | bit_of("neon") : 2 * bit_of(cap) - 1;
}

}  // namespace

IsaSet usable_isas(std::string_view cap) {
  IsaSet runnable = 0;
  for (const KernelTable* table : runnable_kernels()) runnable |= bit_of(table->isa);
  return runnable & allowed_by(cap);
}

const KernelTable& select_kernels(IsaSet isas) {
  const KernelTable* chosen = &kPortableKernels;
  for (const KernelTable* table : runnable_kernels()) {
    if ((isas & bit_of(table->isa)) != 0) chosen = table;
  }
  enable_kernels(*chosen);
  return *chosen;
}

#if defined(__x86_64__)

constexpr int kBf16Index = static_cast<int>(DType::kBFloat16);

const KernelTable& avx_vnni_kernels() {
  static const KernelTable table = [] {
    KernelTable kernels = kAvx2Kernels;
    kernels.isa = "avxvnni";
    kernels.int8_gemm = kAvxVnniInt8Gemm;
    kernels.coded_int8 = &kAvxVnniCoded;
    kernels.attention = &kAvxVnniAttention;
    return kernels;
  }();
  return table;
}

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
