// AVX-512 (F, BW, DQ, VL) with VNNI. Tests also compile this file against SIMDe, which emulates the intrinsics.

#include <immintrin.h>

#include "kernels/cpu/micro_kernel.h"

namespace symfuse::detail {
namespace {

struct Avx512 : Vectors<16> {
  // 6 x 4 vectors: 24 sums, 4 vectors of weights, a broadcast and a mask fill 30 of the 32 registers.
  static constexpr int kPanelVectors = 4;
  static constexpr int kFloatRows = 6;
  static constexpr __mmask16 kAll = 0xffff;  // GCC 12 warns about its own unmasked conversions.

  SYMFUSE_INLINE static F32 multiply_add(F32 a, F32 b, F32 sum) { return _mm512_fmadd_ps(a, b, sum); }
  SYMFUSE_INLINE static F32 from_fp16(U16 half) { return _mm512_maskz_cvtph_ps(kAll, bits_as<__m256i>(half)); }
  SYMFUSE_INLINE static U16 to_fp16(F32 value) {
    return bits_as<U16>(_mm512_maskz_cvtps_ph(kAll, value, _MM_FROUND_TO_NEAREST_INT));
  }
};

/// vpdpbusd adds in 32 bits, so it is exact. It wants A unsigned.
struct Avx512Int8 : Int8Product<Avx512, 6, 128> {
  SYMFUSE_INLINE static void accumulate(Sum& sum, Sum a, Sum b) {
    sum = bits_as<Sum>(_mm512_dpbusd_epi32(bits_as<__m512i>(sum), bits_as<__m512i>(a), bits_as<__m512i>(b)));
  }
};

}  // namespace

constinit const KernelTable kAvx512Kernels = kernel_table<Avx512, Avx512Int8>("avx512");

}  // namespace symfuse::detail
