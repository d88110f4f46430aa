#pragma once

// 128-bit vectors in plain C++, for the files that build on them.

#include "kernels/cpu/simd.h"

namespace symfuse::detail {
namespace {

struct Portable : Vectors<4> {
  static constexpr int kPanelVectors = 2;
  static constexpr int kFloatRows = 5;

  SYMFUSE_INLINE static F32 multiply_add(F32 a, F32 b, F32 sum) { return sum + a * b; }
};

}  // namespace
}  // namespace symfuse::detail
