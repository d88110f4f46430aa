#pragma once

#include <span>

#include "kernels/cpu/gemm.h"
#include "ops/moe/blocks.h"
#include "ops/moe/projections.h"
#include "runtime/job.h"

namespace symfuse::detail {

/// One PE's experts, or its slices of them, packed. It knows nothing of other PEs.
class Experts {
 public:
  /// How many of each matrix's outputs a PE has.
  struct Widths {
    int64_t intermediate;
    int64_t hidden;
  };

  /// One of the two products.
  struct Step {
    std::span<const ExpertBlock> blocks;
    Rows rows;
    FunctionRef<std::byte*(int64_t row)> place;  ///< Of this PE's columns. Each piece is written when it is finished.
    FunctionRef<void()> poll;                    ///< It may throw.
    const Tracer& tracer;
  };

  Experts(Job& job, const MoeConfig& config, std::vector<PackedWeights> packed)
      : job_(job), config_(config), stacks_(std::move(packed)) {}

  double bytes_for(const ExpertKinds& kinds, int64_t experts, Widths widths) const;
  void reserve(const ExpertKinds& kinds, int64_t experts, Widths widths);
  void pack(int64_t first, const Projections& projections);
  int64_t weight_bytes() const;

  const MoeConfig& config() const { return config_; }

  /// What makes a row of x into a token as it travels.
  RowEncoder tokens() const;
  /// And what the first product leaves for the second. Each PE encodes its own columns.
  RowEncoder intermediates() const;

  /// Of an expert's result, before it is weighted. That may be far beyond fp16's range, though the layer's is not.
  DType result_type() const {
    const bool widens = config_.dtype == DType::kFloat16 && config_.arithmetic != Arithmetic::kNarrow;
    return widens ? DType::kFloat32 : config_.dtype;
  }

  // Both return the bytes of weights that they have read.

  /// From tokens to intermediates.
  int64_t activate(const Step& step) const;
  /// From whole rows of intermediates to results.
  int64_t project_down(const Step& step) const;

 private:
  StackPlan plan(const ExpertKinds& kinds, int index, int64_t experts, Widths widths) const;

  Job& job_;
  const MoeConfig& config_;
  std::vector<PackedWeights> stacks_;  ///< As in `Projections`.
};

}  // namespace symfuse::detail
