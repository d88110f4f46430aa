#pragma once

#include <array>
#include <span>

#include "ops/moe/blocks.h"
#include "ops/moe/projections.h"

namespace symfuse::detail {

/// Blocks whose intermediate rows fit the caches together. Their rows number from 0 without gaps.
struct Wave {
  std::span<const Block> blocks;
  std::span<const std::byte* const> tokens;
  std::span<const float> factors;  ///< Of the tokens.
  std::span<std::byte* const> results;
};

/// One PE's experts, packed. It knows nothing of other PEs.
class Experts {
 public:
  Experts(const Compute& compute, const MoeConfig& config) : compute_(compute), config_(config) {}

  double bytes_for(const ExpertKinds& kinds, int64_t experts) const;
  void reserve(const ExpertKinds& kinds, int64_t experts);
  void pack(int64_t first, const Projections& projections);
  int64_t weight_bytes() const;

  Weighting weighting() const { return config_.weighting; }

  /// What makes a row of x into a token as it travels.
  RowEncoder tokens() const { return {compute_.kernels, up().encoding(), config_.dtype, config_.hidden_size}; }
  int64_t result_bytes() const { return config_.hidden_size * size_of(config_.dtype); }

  /// The most rows in a wave.
  int64_t wave_rows() const;

  /// Computes a wave. Each piece of a result is written as soon as it is finished. Tasks call `poll`, which may throw.
  void run(const Wave& wave, HeldRows& intermediates, FunctionRef<void()> poll) const;

 private:
  const PackedWeights& up() const { return stacks_[stacks_.size() - 2]; }
  const PackedWeights& down() const { return stacks_.back(); }

  StackPlan plan(const ExpertKinds& kinds, int index, int64_t experts) const;
  RowEncoder intermediates() const;
  int64_t intermediate_bytes() const;

  void activate(const Wave& wave, std::byte* intermediate_rows, FunctionRef<void()> poll) const;
  void project_down(const Wave& wave, std::span<const std::byte* const> rows, FunctionRef<void()> poll) const;

  const Compute compute_;
  const MoeConfig& config_;
  std::vector<PackedWeights> stacks_;  ///< As in `Projections`.
};

}  // namespace symfuse::detail
