// Attention on AVX2.

#include "kernels/cpu/avx2.h"

#include "kernels/cpu/attention/kernels.h"

namespace symfuse::detail {
namespace {

struct Avx2Int16 : Int16Product<Avx2> {
  static constexpr int kMostDirectQueries = 4;

  /// Assembly keeps each sum in its register: with the products, a tile takes all 16.
  SYMFUSE_INLINE static void accumulate(Sum& sum, Sum a, Sum b) {
    Sum products;
    asm("vpmaddwd %[b], %[a], %[products]\n\t"
        "vpaddd %[products], %[sum], %[sum]"
        : [sum] "+x"(sum), [products] "=&x"(products)
        : [a] "x"(a), [b] "x"(b));
  }
};

}  // namespace

constinit const AttentionKernels kAvx2Attention = attention_kernels<Avx2, Avx2Int16>();

}  // namespace symfuse::detail
