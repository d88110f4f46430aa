// AVX-512 with VNNI.

#include "kernels/cpu/avx512.h"

#include "kernels/cpu/make_table.h"

namespace symfuse::detail {
namespace {

/// vpdpbusd adds in 32 bits, so it is exact. It wants one side unsigned: here A.
struct Avx512Int8 : Int8Product<Avx512, 6, 128> {
  SYMFUSE_INLINE static void accumulate(Sum& sum, Sum a, Sum b) {
    sum = bits_as<Sum>(_mm512_dpbusd_epi32(bits_as<__m512i>(sum), bits_as<__m512i>(a), bits_as<__m512i>(b)));
  }
};

/// And here the codes. A group is only 4 or 8 of these for each sum, too few to hide its load and store. 3 x 4 vectors
/// leave the registers to hold the sums.
struct Avx512Dot : IntegerDot<Avx512, 3> {
  static constexpr int kMostHeldSums = 12;

  /// Or GCC loads the codes again for each row.
  SYMFUSE_INLINE static void keep_in_register([[maybe_unused]] U32& codes) {
#ifdef __AVX512F__
    asm("" : "+v"(codes));
#endif
  }

  SYMFUSE_INLINE static void accumulate(U32& partial, U32 a, U32 codes) { Avx512Int8::accumulate(partial, codes, a); }
};

}  // namespace

constinit const KernelTable kAvx512Kernels = kernel_table<Avx512, Avx512Int8, Avx512Dot>("avx512", kAvx512Attention);

}  // namespace symfuse::detail
