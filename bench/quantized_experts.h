#pragma once

#include <string>

#include "workload.h"

namespace bench {

// Random experts for one PE. They repeat a pool of quantized normal values, which is quick and looks real to a kernel.

/// In one of GGUF's types.
Experts gguf_experts(const MoeShape& shape, const std::string& format);

/// e4m3 with a scale for each block of 128 x 128.
Experts fp8_experts(const MoeShape& shape);

/// Symmetric, with bf16 scales, as compressed-tensors holds them.
Experts int4_experts(const MoeShape& shape, int64_t group_size);

}  // namespace bench
