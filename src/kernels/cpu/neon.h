#pragma once

// NEON, for the files that build on it.

#include <arm_neon.h>

#include "kernels/cpu/simd.h"

namespace symfuse::detail {
namespace {

struct Neon : Vectors<4> {
  // 6 x 4 vectors: 24 sums, 4 vectors of weights, a broadcast and a mask fill 30 of the 32 registers.
  static constexpr int kPanelVectors = 4;
  static constexpr int kFloatRows = 6;

  SYMFUSE_INLINE static F32 multiply_add(F32 a, F32 b, F32 sum) { return vfmaq_f32(sum, a, b); }
  SYMFUSE_INLINE static F32 from_fp16(U16 half) { return vcvt_f32_f16(vreinterpret_f16_u16(half)); }
  SYMFUSE_INLINE static U16 to_fp16(F32 value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }
  SYMFUSE_INLINE static U32 look_up(Table table, U32 indices) {
    return vreinterpretq_u32_u8(vqtbl1q_u8(table, vreinterpretq_u8_u32(indices & 0x8f8f8f8fU)));
  }
};

}  // namespace
}  // namespace symfuse::detail
