#pragma once

#include "harness.h"

namespace bench {

struct AttentionShape {
  const char* word;
  const char* name;
  int64_t heads;
  int64_t kv_heads;
  int64_t key_size;
  int64_t value_size;

  bool is_latent() const { return value_size != key_size; }
  /// Of one position.
  int64_t bytes(symfuse::KvType type) const {
    return kv_heads * (bytes_of(type, key_size) + (is_latent() ? 0 : bytes_of(type, value_size)));
  }
  /// Of the last `queries` tokens of a causal context.
  double gigaflop(int64_t queries, int64_t context) const {
    return 1e-9 * static_cast<double>(heads * (key_size + value_size) * queries * (2 * context - queries + 1));
  }
  /// Enough to leave every cache of the CPU before their next turn.
  int64_t layers(symfuse::KvType type, int64_t context) const {
    return (int64_t{256} << 20) / (bytes(type) * context) + 1;
  }
};

inline constexpr AttentionShape kAttentionShapes[] = {{"size128", "32 heads on 4 of 128", 32, 4, 128, 128},
                                                      {"size64", "64 heads on 8 of 64", 64, 8, 64, 64},
                                                      {"size256", "16 heads on 2 of 256", 16, 2, 256, 256},
                                                      {"latent16", "16 latent heads", 16, 1, 576, 512},
                                                      {"latent128", "128 latent heads", 128, 1, 576, 512}};

/// Caches that are called in a cycle, so that their rows come from memory. All hold the same normal values, which are
/// the same for any number of PEs.
class ColdCaches {
 public:
  static constexpr int64_t kMostQueries = 512;

  /// Collective.
  ColdCaches(const symfuse::Team& world, const AttentionShape& shape, symfuse::KvType type, int64_t context);

  /// Collective. Attends to the first `context` positions of the next cache, and returns the output.
  symfuse::TensorView attend(int64_t queries, int64_t context, const symfuse::AttentionOptions& options = {});

  const symfuse::KvCache& first() const { return caches_[0]; }
  /// fp32 [queries, heads, key size].
  const float* q() const { return q_.data<float>(); }

 private:
  AttentionShape shape_;
  std::vector<symfuse::KvCache> caches_;
  Buffer q_;
  Buffer out_;
  std::size_t next_ = 0;
};

}  // namespace bench
