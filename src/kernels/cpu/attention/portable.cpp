// Attention on 128-bit vectors in plain C++, in floats.

#include "kernels/cpu/portable.h"

#include "kernels/cpu/attention/kernels.h"

namespace symfuse::detail {

constinit const AttentionKernels kPortableAttention = attention_kernels<Portable>();

}  // namespace symfuse::detail
