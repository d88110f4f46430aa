// AVX512-BF16, for rows in bf16. vdpbf16ps equals two multiply-adds, the odd element first, with subnormals flushed. It
// serves every number of rows, so that a row's bits do not depend on the batch.

#include "kernels/cpu/avx512.h"
#include "kernels/cpu/coded_kernel.h"
#include "kernels/cpu/micro_kernel.h"

namespace symfuse::detail {
namespace {

template <class Pairs>
SYMFUSE_INLINE Avx512::F32 dot_pairs(Avx512::F32 sum, Pairs a, Pairs b) {
  return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
}

/// A pair stays as it is, in the place of a float.
struct PairProduct : Bf16Product<Avx512> {
  static constexpr int kParts = 1;

  SYMFUSE_INLINE static Sum weights(const std::byte* step, int /*part*/, int vector) {
    return load<Sum>(step + vector * sizeof(Sum));
  }
  SYMFUSE_INLINE static void accumulate(Sum& sum, Sum a, Sum b) { sum = dot_pairs(sum, a, b); }
};

struct PairDot : FloatDot<Avx512> {
  static constexpr int kParts = 2;

  template <class Decoder>
  SYMFUSE_INLINE static U32 weights(const std::byte* block, int step, int part, int vector) {
    return Decoder::pairs(block, step, part, vector);
  }
  SYMFUSE_INLINE static int word(int step, int part) { return step * kParts + part; }
  SYMFUSE_INLINE static void store_words(std::uint32_t* words, int vector, F32 values) {
    store(words + vector * Avx512::kLanes / 2, Avx512::truncate(bits_as<U32>(values) >> 16));
  }
  SYMFUSE_INLINE static void accumulate(F32& partial, U32 a, U32 codes) { partial = dot_pairs(partial, a, codes); }
};

}  // namespace

constinit const GemmKernel kAvx512Bf16Gemm = gemm_kernel<Avx512, PairProduct>(copy_bf16);
constinit const CodedKernels kAvx512Bf16Coded = coded_kernels<Avx512, PairDot>();

}  // namespace symfuse::detail
