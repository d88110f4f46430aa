// Top-k on AVX-512.

#include <immintrin.h>

#include "kernels/cpu/topk/kernels.h"

namespace symfuse::detail {
namespace {

struct Avx512Keys : Vectors<16> {
  template <class V>
  SYMFUSE_INLINE static I32 sign_extend(V value) {
    return __builtin_convertvector(value, I32);
  }

  SYMFUSE_INLINE static I32 with_sign(I32 magnitude, I32 bits) { return bits < 0 ? -magnitude : magnitude; }

  SYMFUSE_INLINE static unsigned lanes_below(I32 a, I32 b) {
    return _mm512_cmpgt_epi32_mask(bits_as<__m512i>(b), bits_as<__m512i>(a));
  }

  /// In a register, since Zen 4 is very slow to compress straight into memory.
  SYMFUSE_INLINE static LaneList<I32> list_lanes(unsigned set) {
    const auto numbers = bits_as<__m512i>(lane_numbers<I32>());
    return {bits_as<I32>(_mm512_mask_compress_epi32(numbers, set, numbers)), __builtin_popcount(set)};
  }
};

}  // namespace

constinit const TopkKernels kAvx512TopkKernels = topk_table<Avx512Keys>();

}  // namespace symfuse::detail
