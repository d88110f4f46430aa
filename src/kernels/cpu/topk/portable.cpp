// Top-k on 128-bit vectors in plain C++. On aarch64 this is the NEON code.

#include "kernels/cpu/topk/kernels.h"

namespace symfuse::detail {
namespace {

struct Portable : Vectors<4> {
  template <class V>
  SYMFUSE_INLINE static I32 sign_extend(V value) {
    return __builtin_convertvector(value, I32);
  }

  SYMFUSE_INLINE static I32 with_sign(I32 magnitude, I32 bits) { return (magnitude ^ (bits >> 31)) - (bits >> 31); }

  SYMFUSE_INLINE static unsigned lanes_below(I32 a, I32 b) {
    return fold_lanes<int32_t>((a < b) & I32{1, 2, 4, 8}, [](I32 x, I32 y) { return x | y; });
  }

  SYMFUSE_INLINE static LaneList<I32> list_lanes(unsigned set) { return look_up_lanes<I32>(set); }
};

}  // namespace

constinit const TopkKernels kPortableTopkKernels = topk_table<Portable>();

}  // namespace symfuse::detail
