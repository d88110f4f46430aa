#pragma once

// Stands in for the compiler's header, so that the AVX-512 and AMX kernels compile, unchanged, for any CPU.

#include <emmintrin.h>
#define __m128bh simde_alias_m128bh  // NOLINT(bugprone-reserved-identifier): Clang's SSE2 header has taken the name.

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/blend.h>
#include <simde/x86/avx512/cmpgt.h>
#include <simde/x86/avx512/compress.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/f16c.h>

#include "tiles.h"

// None of these is inlined, which keeps the kernels quick to compile.
namespace emulated {

simde__m512 fmadd_ps(simde__m512 a, simde__m512 b, simde__m512 sum);
simde__m512i dpbusd_epi32(simde__m512i sum, simde__m512i a, simde__m512i b);
simde__m512i shuffle_epi8(simde__m512i table, simde__m512i indices);
simde__m512i mask_blend_epi16(simde__mmask32 mask, simde__m512i a, simde__m512i b);

// SIMDe 0.7 lacks the rest. The kernels' mask is always full.
simde__m512 cvtph_ps(simde__mmask16 all, simde__m256i value);
simde__m256i cvtps_ph(simde__mmask16 all, simde__m512 value, int nearest);
simde__m512i dpwssd_epi32(simde__m512i sum, simde__m512i a, simde__m512i b);
simde__m512i mask2_permutex2var_epi16(simde__m512i low, simde__m512i indices, simde__mmask32 mask, simde__m512i high);
simde__mmask32 test_epi16_mask(simde__m512i a, simde__m512i b);
simde__m512 dpbf16_ps(simde__m512 sum, simde__m512i a, simde__m512i b);

}  // namespace emulated

// NOLINTBEGIN(bugprone-reserved-identifier)
#undef _mm512_fmadd_ps
#undef _mm512_dpbusd_epi32
#undef _mm512_shuffle_epi8
#undef _mm512_mask_blend_epi16
#define __mmask16 simde__mmask16
#define __m512bh simde__m512i
#define _mm512_fmadd_ps emulated::fmadd_ps
#define _mm512_dpbusd_epi32 emulated::dpbusd_epi32
#define _mm512_shuffle_epi8 emulated::shuffle_epi8
#define _mm512_mask_blend_epi16 emulated::mask_blend_epi16
#define _knot_mask32(mask) (~(mask))
#define _mm512_mask2_permutex2var_epi16 emulated::mask2_permutex2var_epi16
#define _mm512_test_epi16_mask emulated::test_epi16_mask
#define _mm512_maskz_cvtph_ps emulated::cvtph_ps
#define _mm512_maskz_cvtps_ph emulated::cvtps_ph
#define _mm512_dpwssd_epi32 emulated::dpwssd_epi32
#define _mm512_dpbf16_ps emulated::dpbf16_ps
#define _tile_loadconfig emulated::configure_tiles
#define _tile_release emulated::release_tiles
#define _tile_loadd emulated::load_tile
#define _tile_stored emulated::store_tile
#define _tile_dpbusd emulated::multiply_int8_tiles
#define _tile_dpbf16ps emulated::multiply_bf16_tiles
// NOLINTEND(bugprone-reserved-identifier)
