#pragma once

// What AVX2 and AVX-512 share.

#include "kernels/cpu/simd.h"

namespace symfuse::detail {
namespace {

/// Four lanes from `first` on, each from `place(lane)`. Assembly, because GCC inserts even the first word, and so waits
/// for whatever was in the register.
template <class Place>
SYMFUSE_INLINE Vector<float, 4> assemble_four(Place place, int first) {
  Vector<float, 4> words;
  asm("vmovd %1, %0" : "=x"(words) : "m"(*place(first)));
  asm("vinsertps $0x10, %1, %0, %0" : "+x"(words) : "m"(*place(first + 1)));
  asm("vinsertps $0x20, %1, %0, %0" : "+x"(words) : "m"(*place(first + 2)));
  asm("vinsertps $0x30, %1, %0, %0" : "+x"(words) : "m"(*place(first + 3)));
  return words;
}

}  // namespace
}  // namespace symfuse::detail
