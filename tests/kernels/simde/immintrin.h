#pragma once

// Stands in for the compiler's header, so that the AVX-512 kernels compile, unchanged, for any CPU.

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/f16c.h>

// SIMDe 0.7 has the fp16 conversions only at 256 bits. The kernels' mask is always full.

template <class Half>
struct Halves {
  Half low;
  Half high;
};

inline simde__m512 emulated_cvtph_ps(simde__mmask16 /*all*/, simde__m256i value) {
  const auto in = __builtin_bit_cast(Halves<simde__m128i>, value);
  const Halves<simde__m256> out{simde_mm256_cvtph_ps(in.low), simde_mm256_cvtph_ps(in.high)};
  return __builtin_bit_cast(simde__m512, out);
}

inline simde__m256i emulated_cvtps_ph(simde__mmask16 /*all*/, simde__m512 value, int /*nearest*/) {
  const auto in = __builtin_bit_cast(Halves<simde__m256>, value);
  const Halves<simde__m128i> out{simde_mm256_cvtps_ph(in.low, 0), simde_mm256_cvtps_ph(in.high, 0)};
  return __builtin_bit_cast(simde__m256i, out);
}

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __mmask16 simde__mmask16
#define _mm512_maskz_cvtph_ps emulated_cvtph_ps
#define _mm512_maskz_cvtps_ph emulated_cvtps_ph
// NOLINTEND(bugprone-reserved-identifier)
