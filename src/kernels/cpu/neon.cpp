// NEON with the dot product instructions of Armv8.2.

#include "kernels/cpu/neon.h"

#include "kernels/cpu/make_table.h"

namespace symfuse::detail {
namespace {

struct NeonInt8 : Int8Product<Neon, 6, 0> {
  SYMFUSE_INLINE static void accumulate(Sum& sum, Sum a, Sum b) {
    sum =
        vreinterpretq_u32_s32(vdotq_s32(vreinterpretq_s32_u32(sum), vreinterpretq_s8_u32(b), vreinterpretq_s8_u32(a)));
  }
};

}  // namespace

constinit const KernelTable kNeonKernels =
    kernel_table<Neon, NeonInt8, SignedDot<Neon, NeonInt8>>("neon", kNeonAttention);

}  // namespace symfuse::detail
