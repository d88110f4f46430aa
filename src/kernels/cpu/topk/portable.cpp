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

  SYMFUSE_INLINE static unsigned lane_bits(I32 comparison) {
    I32 bits = comparison & I32{1, 2, 4, 8};
    bits |= shuffle<FlipLaneBits<2>>(bits, bits);
    bits |= shuffle<FlipLaneBits<1>>(bits, bits);
    return bits[0];
  }
};

}  // namespace

constinit const TopkKernels kPortableTopkKernels = topk_table<Portable>();

}  // namespace symfuse::detail
