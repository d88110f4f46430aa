// Attention on NEON, which multiplies 16-bit integers no faster than floats.

#include "kernels/cpu/neon.h"

#include "kernels/cpu/attention/kernels.h"

namespace symfuse::detail {

constinit const AttentionKernels kNeonAttention = attention_kernels<Neon>();

}  // namespace symfuse::detail
