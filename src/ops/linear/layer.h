#pragma once

#include "kernels/cpu/packed_weights.h"
#include "runtime/collective.h"
#include "symfuse/linear.h"

namespace symfuse::detail {

inline constexpr std::size_t kMostLinearsTogether = 64;

/// One PE's part of a `Linear`.
struct LinearSlice {
  Team team;
  int64_t outputs = 0;  ///< Of the whole matrix.
  int64_t number = 0;   ///< Among the team's, so that PEs which call different ones find out.
  std::string_view traced_name{};
  PackedWeights weights{};
};

/// A layer of a call, and the place for its result.
struct LinearPart {
  const LinearSlice* layer;
  const TensorView* out;
};

/// After an `open` whose payload was each PE's `BatchSize`.
void run_linear(Collective& call, std::span<const LinearPart> parts, const ConstTensorView& x, bool same_tokens);

}  // namespace symfuse::detail
