// Top-k on AVX2.

#include <immintrin.h>

#include "kernels/cpu/topk/kernels.h"

namespace symfuse::detail {
namespace {

struct Avx2 : Vectors<8> {
  SYMFUSE_INLINE static I32 sign_extend(I32 value) { return value; }
  SYMFUSE_INLINE static I32 sign_extend(Vector<std::int16_t, kLanes> value) {
    return bits_as<I32>(_mm256_cvtepi16_epi32(bits_as<__m128i>(value)));
  }

  SYMFUSE_INLINE static I32 with_sign(I32 magnitude, I32 bits) {
    return bits_as<I32>(_mm256_sign_epi32(bits_as<__m256i>(magnitude), bits_as<__m256i>(bits)));
  }

  SYMFUSE_INLINE static unsigned lanes_below(I32 a, I32 b) { return _mm256_movemask_ps(bits_as<__m256>(a < b)); }
  SYMFUSE_INLINE static LaneList<I32> list_lanes(unsigned set) { return look_up_lanes<I32>(set); }
};

}  // namespace

constinit const TopkKernels kAvx2TopkKernels = topk_table<Avx2>();

}  // namespace symfuse::detail
