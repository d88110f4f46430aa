// AVX2 with the dot products of AVX-VNNI, which many of Intel's processors have without AVX-512.

#include "kernels/cpu/avx2.h"
#include "kernels/cpu/coded_kernel.h"
#include "kernels/cpu/micro_kernel.h"

namespace symfuse::detail {
namespace {

/// vpdpbusd adds in 32 bits, so it is exact. It wants one side unsigned: here A.
struct AvxVnniInt8 : Int8Product<Avx2, 6, 128> {
  /// Assembly keeps each sum in its register, and asks for the encoding that needs no AVX-512.
  SYMFUSE_INLINE static void accumulate(Sum& sum, Sum a, Sum b) {
    asm("%{vex%} vpdpbusd %[b], %[a], %[sum]" : [sum] "+x"(sum) : [a] "x"(a), [b] "x"(b));
  }
};

/// And here the codes, of any width.
struct AvxVnniDot : IntegerDot<Avx2, 6> {
  SYMFUSE_INLINE static void accumulate(U32& partial, U32 a, U32 codes) { AvxVnniInt8::accumulate(partial, codes, a); }
};

}  // namespace

constinit const GemmKernel kAvxVnniInt8Gemm = gemm_kernel<Avx2, AvxVnniInt8>(AvxVnniInt8::pack_row);
constinit const CodedKernels kAvxVnniCoded = coded_kernels<Avx2, AvxVnniDot>();

}  // namespace symfuse::detail
