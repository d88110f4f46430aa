#pragma once

#include <span>

#include "cold_caches.h"
#include "ggml_support.h"

namespace bench {

/// ggml's flash attention as llama.cpp builds it, on as many layers as `caches` has and with the same values.
class GgmlAttention {
 public:
  GgmlAttention(const symfuse::Team& world, const AttentionShape& shape, symfuse::KvType type, int64_t context,
                const ColdCaches& caches);

  /// Builds the graphs for the last `queries` tokens, and for the first `group` heads of each KV head. Each call of the
  /// result runs the next layer's, and returns its output.
  std::function<std::span<const float>()> plan(int64_t queries, int64_t group) const;

 private:
  AttentionShape shape_;
  int64_t context_;
  const float* q_;
  GgmlCpu cpu_;
  ggml_context_ptr descriptions_;
  ggml_backend_buffer_ptr memory_;
  /// Of each layer, [positions, KV heads, size]. Latent ones have no values.
  std::vector<std::pair<ggml_tensor*, ggml_tensor*>> layers_;
};

}  // namespace bench
