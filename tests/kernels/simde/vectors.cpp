#include <array>
#include <bit>

#include "immintrin.h"

namespace emulated {

simde__m512 fmadd_ps(simde__m512 a, simde__m512 b, simde__m512 sum) { return simde_mm512_fmadd_ps(a, b, sum); }

simde__m512i dpbusd_epi32(simde__m512i sum, simde__m512i a, simde__m512i b) {
  return simde_mm512_dpbusd_epi32(sum, a, b);
}

simde__m512i shuffle_epi8(simde__m512i table, simde__m512i indices) { return simde_mm512_shuffle_epi8(table, indices); }

template <class Half>
struct Halves {
  Half low;
  Half high;
};

simde__m512 cvtph_ps(simde__mmask16 /*all*/, simde__m256i value) {
  const auto in = __builtin_bit_cast(Halves<simde__m128i>, value);
  const Halves<simde__m256> out{simde_mm256_cvtph_ps(in.low), simde_mm256_cvtph_ps(in.high)};
  return __builtin_bit_cast(simde__m512, out);
}

simde__m256i cvtps_ph(simde__mmask16 /*all*/, simde__m512 value, int /*nearest*/) {
  const auto in = __builtin_bit_cast(Halves<simde__m256>, value);
  const Halves<simde__m128i> out{simde_mm256_cvtps_ph(in.low, 0), simde_mm256_cvtps_ph(in.high, 0)};
  return __builtin_bit_cast(simde__m256i, out);
}

simde__m512i dpwssd_epi32(simde__m512i sum, simde__m512i a, simde__m512i b) {
  const auto left = std::bit_cast<std::array<std::int16_t, 32>>(a);
  const auto right = std::bit_cast<std::array<std::int16_t, 32>>(b);
  auto sums = std::bit_cast<std::array<std::uint32_t, 16>>(sum);
  for (int i = 0; i < 32; ++i) sums[i / 2] += left[i] * right[i];
  return std::bit_cast<simde__m512i>(sums);
}

using Words = std::array<std::uint16_t, 32>;

simde__m512i mask_blend_epi16(simde__mmask32 mask, simde__m512i a, simde__m512i b) {
  return simde_mm512_mask_blend_epi16(mask, a, b);
}

simde__m512i mask2_permutex2var_epi16(simde__m512i low, simde__m512i indices, simde__mmask32 mask, simde__m512i high) {
  const auto table = std::bit_cast<std::array<std::uint16_t, 64>>(
      Halves<Words>{std::bit_cast<Words>(low), std::bit_cast<Words>(high)});
  auto words = std::bit_cast<Words>(indices);
  for (; mask != 0; mask &= mask - 1) words[std::countr_zero(mask)] = table[words[std::countr_zero(mask)] % 64];
  return std::bit_cast<simde__m512i>(words);
}

simde__mmask32 test_epi16_mask(simde__m512i a, simde__m512i b) {
  const auto left = std::bit_cast<Words>(a);
  const auto right = std::bit_cast<Words>(b);
  simde__mmask32 mask = 0;
  for (int i = 0; i < 32; ++i) mask |= ((left[i] & right[i]) != 0 ? 1U : 0U) << i;
  return mask;
}

simde__m512 dpbf16_ps(simde__m512 sum, simde__m512i a, simde__m512i b) {
  const auto left = std::bit_cast<std::array<std::uint32_t, 16>>(a);
  const auto right = std::bit_cast<std::array<std::uint32_t, 16>>(b);
  auto sums = std::bit_cast<std::array<float, 16>>(sum);
  for (int i = 0; i < 16; ++i)
    sums[i] = add_bf16_product(add_bf16_product(sums[i], left[i] >> 16, right[i] >> 16), left[i], right[i]);
  return std::bit_cast<simde__m512>(sums);
}

}  // namespace emulated
