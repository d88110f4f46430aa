#pragma once

#include <optional>

#include "cold_caches.h"
#include "workload.h"

namespace bench {

// Layers that are called in a cycle, so that their weights come from memory. The weights, the tokens and the routes are
// the same for any number of PEs and any placement, and so the outputs must be too.

/// int8 has bf16 tokens and the narrow arithmetic. Q4_K has fp32 tokens, as llama.cpp does, and quantizes its
/// activations.
enum class Format { kInt8, kQ4K };

/// "int8" or "q4_k".
std::string name_of(Format format);
std::optional<Format> format_named(const std::string& name);

enum class TokensOn { kEveryPe, kFirstPe };

/// Some calls in a row.
struct Sample {
  double seconds = 0;                   ///< Of the slowest PE.
  int64_t weight_bytes_read = 0;        ///< By all PEs. Only a MoE layer counts them.
  std::optional<std::size_t> digest{};  ///< Of this PE's last output, if it has tokens.
};

/// Collective. Wakes the threads with calls that are not timed, and then times `calls` calls.
using Sampler = std::function<Sample(int64_t tokens, int calls)>;

/// Collective. Layers of `kManyExperts`, with new routes in each call.
Sampler cold_moe_layers(const symfuse::Team& world, Format format, TokensOn tokens_on,
                        const symfuse::Placement& placement, int layers);

/// Collective. Square `Linear` layers of this size, enough of them to have `bytes` of weights.
Sampler cold_linear_layers(const symfuse::Team& world, Format format, TokensOn tokens_on, int64_t size, int64_t bytes);

/// Collective. Attention on f16 caches with this many positions.
Sampler cold_attention(const symfuse::Team& world, const AttentionShape& shape, int64_t context);

}  // namespace bench
