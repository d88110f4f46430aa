#pragma once

#include "ops/moe/check.h"
#include "ops/moe/experts.h"
#include "ops/moe/placement.h"
#include "runtime/collective.h"

namespace symfuse::detail {

/// One PE's arguments to a forward pass.
struct Batch {
  const TensorView& out;
  const ConstTensorView& x;
  const ConstTensorView& expert_ids;
  const ConstTensorView& expert_weights;
};

/// The forward pass, after an `open` whose payload was each PE's `BatchSize`.
void run_forward(Collective& call, const ExpertMap& map, const Experts& experts, const Batch& batch,
                 const MoeOptions& options, MoeStats& stats);

}  // namespace symfuse::detail
