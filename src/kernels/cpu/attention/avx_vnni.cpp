// Attention on AVX2 with AVX-VNNI.

#include "kernels/cpu/attention/kernels.h"
#include "kernels/cpu/avx2.h"

namespace symfuse::detail {
namespace {

struct AvxVnniInt16 : Int16Product<Avx2> {
  static constexpr int kMostDirectQueries = 4;

  SYMFUSE_INLINE static void accumulate(Sum& sum, Sum a, Sum b) {
    asm("%{vex%} vpdpwssd %[b], %[a], %[sum]" : [sum] "+x"(sum) : [a] "x"(a), [b] "x"(b));
  }
};

}  // namespace

constinit const AttentionKernels kAvxVnniAttention = attention_kernels<Avx2, AvxVnniInt16>();

}  // namespace symfuse::detail
