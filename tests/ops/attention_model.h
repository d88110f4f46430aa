#pragma once

// A call of attention on a cache, with everything that it takes.

#include <random>

#include "support/jobs.h"
#include "support/values.h"

namespace symfuse::test {

inline const std::vector<KvType> kKvTypes = {KvType::kF32, KvType::kF16, KvType::kBf16, KvType::kQ8_0, KvType::kQ4_0};

/// `count` numbers from `first` on.
std::vector<int64_t> run_of(int64_t first, int64_t count);

struct AttentionCase {
  struct Text {
    int64_t queries;
    std::vector<int64_t> positions;
  };

  /// With normal keys, values and queries. The sequences' rows follow each other.
  AttentionCase(const KvCacheConfig& config, int64_t group, std::vector<Text> texts, std::uint64_t seed = 1);

  /// Inside a property: any shape, types and variants, with contexts of up to `longest` positions.
  static AttentionCase drawn(int64_t longest);

  int64_t heads() const { return q.size(1); }
  int64_t value_size() const { return config.value_size.value_or(config.key_size); }
  int64_t longest() const;

  /// Keeps each position with this probability. A mask of floats also gets a bias.
  void add_mask(DType type, bool by_head, double kept);

  KvCache filled_cache(const Team& team) const;
  std::vector<Sequence> sequences() const;
  AttentionOptions options() const;
  Values attend(const KvCache& cache) const;

  /// The output of token `query` of a text, in a call of its own whose context ends with that token.
  Values attend_alone(const KvCache& cache, std::size_t text, int64_t query) const;

  /// The largest error of `out` against fp64 on the cache's own values, as a share of what its types allow.
  double error_of(const Values& out, const KvCache& cache) const;

  KvCacheConfig config;
  std::vector<Text> texts;
  std::vector<int64_t> rows;
  Values q;
  Values k;
  Values v;
  AttentionOptions variants;  ///< Without the arrays.
  Values slopes;
  Values sinks;
  Values mask;
  std::vector<std::uint8_t> mask_bytes;  ///< If the mask is passed as bytes.
  std::mt19937_64 random;
};

}  // namespace symfuse::test
