#pragma once

// AVX2 with FMA, F16C and BMI2, for the files that build on it.

#include <immintrin.h>

#include "kernels/cpu/x86.h"

namespace symfuse::detail {
namespace {

struct Avx2 : Vectors<8> {
  // 6 x 2 vectors: 12 sums cover the FMA latency and leave 4 of the 16 registers for operands.
  static constexpr int kPanelVectors = 2;
  static constexpr int kFloatRows = 6;

  SYMFUSE_INLINE static F32 multiply_add(F32 a, F32 b, F32 sum) { return _mm256_fmadd_ps(a, b, sum); }

  /// Assembly keeps each sum in its register. Given the intrinsic, GCC moves them around and spills one.
  SYMFUSE_INLINE static void accumulate(F32& sum, F32 a, F32 b) {
    asm("vfmadd231ps %[a], %[b], %[sum]" : [sum] "+x"(sum) : [a] "x"(a), [b] "x"(b));
  }

  SYMFUSE_INLINE static F32 from_fp16(U16 half) { return _mm256_cvtph_ps(bits_as<__m128i>(half)); }
  SYMFUSE_INLINE static U16 to_fp16(F32 value) {
    return bits_as<U16>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
  SYMFUSE_INLINE static U32 extend(U16 value) { return bits_as<U32>(_mm256_cvtepu16_epi32(bits_as<__m128i>(value))); }

  SYMFUSE_INLINE static I32 from_int8(I8 value) {
    return bits_as<I32>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bits_as<std::int64_t>(value))));
  }

  SYMFUSE_INLINE static U16 truncate(U32 value) {
    const auto words = bits_as<__m256i>(value);
    return bits_as<U16>(_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }

  SYMFUSE_INLINE static I8 to_int8(I32 value) {
    const auto words = bits_as<__m256i>(value);
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    return bits_as<I8>(_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
  }

  template <class Place>
  SYMFUSE_INLINE static U32 assemble(Place place) {
    return bits_as<U32>(_mm256_set_m128(assemble_four(place, 4), assemble_four(place, 0)));
  }

  SYMFUSE_INLINE static U32 look_up(Table table, U32 indices) {
    const __m256i both_halves = _mm256_broadcastsi128_si256(bits_as<__m128i>(table));
    return bits_as<U32>(_mm256_shuffle_epi8(both_halves, bits_as<__m256i>(indices)));
  }
};

}  // namespace
}  // namespace symfuse::detail
