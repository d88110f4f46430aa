#pragma once

// AVX-512 (F, BW, DQ, VL), for the files that build on it. Tests also compile them against SIMDe, which emulates the
// intrinsics.

#include <immintrin.h>

#include "kernels/cpu/x86.h"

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

#ifdef __AVX512F__  // The plain versions serve an emulator. From them, GCC would make several instructions of each.
  SYMFUSE_INLINE static U32 extend(U16 value) {
    return bits_as<U32>(_mm512_maskz_cvtepu16_epi32(kAll, bits_as<__m256i>(value)));
  }
  SYMFUSE_INLINE static I32 from_int8(I8 value) {
    return bits_as<I32>(_mm512_maskz_cvtepi8_epi32(kAll, bits_as<__m128i>(value)));
  }
  SYMFUSE_INLINE static U32 rotate(U32 value, unsigned bits) {
    return bits_as<U32>(_mm512_maskz_rolv_epi32(kAll, bits_as<__m512i>(value), bits_as<__m512i>(splat<U32>(bits))));
  }

  template <class Place>
  SYMFUSE_INLINE static U32 assemble(Place place) {
    __m512 words = _mm512_castps128_ps512(assemble_four(place, 0));
    words = _mm512_insertf32x4(words, assemble_four(place, 4), 1);
    words = _mm512_insertf32x4(words, assemble_four(place, 8), 2);
    return bits_as<U32>(_mm512_insertf32x4(words, assemble_four(place, 12), 3));
  }
#endif

  SYMFUSE_INLINE static U32 look_up(Table table, U32 indices) {
    const auto words = bits_as<Vector<std::uint32_t, 4>>(table);
    const U32 all_quarters = __builtin_shufflevector(words, words, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3);
    return bits_as<U32>(_mm512_shuffle_epi8(bits_as<__m512i>(all_quarters), bits_as<__m512i>(indices)));
  }

  using Halves = Vector<std::uint16_t, 32>;

  /// Each 16 bits of `indices` pick one of `kSize` entries by their low bits. An instruction chooses among 64.
  template <int kSize>
  SYMFUSE_INLINE static Halves look_up_halves(const std::uint16_t* table, Halves indices) {
    const auto is_upper = _mm512_test_epi16_mask(bits_as<__m512i>(indices), _mm512_set1_epi16(kSize / 2));
    if constexpr (kSize == 128) {
      // The lanes that the first leaves out keep their indices for the second.
      const auto among_64 = [](const std::uint16_t* entries, __m512i lanes, auto which) __attribute__((always_inline)) {
        return _mm512_mask2_permutex2var_epi16(load<__m512i>(entries), lanes, which, load<__m512i>(entries + 32));
      };
      const __m512i some = among_64(table, bits_as<__m512i>(indices), _knot_mask32(is_upper));
      return bits_as<Halves>(among_64(table + 64, some, is_upper));
    } else {
      return bits_as<Halves>(
          _mm512_mask_blend_epi16(is_upper, bits_as<__m512i>(look_up_halves<kSize / 2>(table, indices)),
                                  bits_as<__m512i>(look_up_halves<kSize / 2>(table + kSize / 2, indices))));
    }
  }
};

/// `PackRow` for the instructions that multiply bf16 as it is. It pads to their longest step.
SYMFUSE_INLINE void copy_bf16(std::byte* packed, const std::byte* row, int64_t count) {
  std::memcpy(packed, row, 2 * count);
  std::memset(packed + 2 * count, 0, 64);
}

}  // namespace
}  // namespace symfuse::detail
