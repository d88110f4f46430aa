#pragma once

#include <optional>

#include "symfuse/export.h"
#include "symfuse/team.h"
#include "symfuse/tensor.h"

namespace symfuse {

/// All are fp32 [sequences, tokens, heads, size], with any strides but the last, which is 1.
struct DeltaInputs {
  /// These two may have fewer heads. Head h then takes their head h modulo that number, as in GGUF files.
  ConstTensorView q;
  ConstTensorView k;
  ConstTensorView v;
  ConstTensorView log_decay;  ///< Of size 1, or with a value for each element of a key.
  ConstTensorView beta;       ///< Of size 1.
};

struct DeltaOptions {
  /// Only these heads of `out` and `state` are touched, so that PEs can share them. By default all.
  std::optional<RowRange> heads{};
};

/// The gated delta rule of linear attention, on this PE's threads. It is not collective. `state` is fp32 [sequences,
/// heads, value size, key size] with contiguous matrices, and `out` is like `v`. For each token in turn:
///
///     state = state * exp(log_decay)
///     state = state + outer(beta * (v - state k), k)
///     out   = state q / sqrt(key size)
///
/// With one release and instruction set, the bits do not depend on the threads, or on how tokens are cut into calls.
SYMFUSE_API void gated_delta(const Team& team, const TensorView& out, const TensorView& state,
                             const DeltaInputs& inputs, const DeltaOptions& options = {});

}  // namespace symfuse
