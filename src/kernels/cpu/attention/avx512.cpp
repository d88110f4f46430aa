// Attention on AVX-512 with VNNI.

#include "kernels/cpu/avx512.h"

#include "kernels/cpu/attention/kernels.h"

namespace symfuse::detail {
namespace {

struct Avx512Int16 : Int16Product<Avx512> {
  static constexpr int kMostDirectQueries = 16;

  SYMFUSE_INLINE static void accumulate(Sum& sum, Sum a, Sum b) {
    sum = bits_as<Sum>(_mm512_dpwssd_epi32(bits_as<__m512i>(sum), bits_as<__m512i>(a), bits_as<__m512i>(b)));
  }

#ifdef __AVX512F__  // GCC 12 would spend an instruction on the broadcast.
  SYMFUSE_INLINE static void accumulate_word(Sum& sum, const std::byte* word, Sum b) {
    asm("vpdpwssd %[a]%{1to16%}, %[b], %[sum]"
        : [sum] "+v"(sum)
        : [a] "m"(*reinterpret_cast<const std::byte(*)[4]>(word)), [b] "v"(b));
  }
#endif
};

}  // namespace

constinit const AttentionKernels kAvx512Attention = attention_kernels<Avx512, Avx512Int16>();

}  // namespace symfuse::detail
