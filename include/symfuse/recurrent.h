#pragma once

// The recurrent layers of hybrid models, on this PE's threads. They are not collective. `state` is fp32 [sequences,
// heads, rows, columns] with contiguous matrices, and is updated in place. `out` is fp32 [sequences, tokens, heads,
// rows]. With one release and instruction set, the bits do not depend on the threads, or on how tokens are cut into
// calls.

#include <optional>

#include "symfuse/export.h"
#include "symfuse/team.h"
#include "symfuse/tensor.h"

namespace symfuse {

struct RecurrentOptions {
  /// Only these heads of `out` and `state` are touched, so that PEs can share them. By default all.
  std::optional<RowRange> heads{};
};

/// All are fp32 [sequences, tokens, heads, size], with any strides but the last, which is 1.
struct DeltaInputs {
  /// These two may have fewer heads. Head h then takes their head h modulo that number, as in GGUF files.
  ConstTensorView q;
  ConstTensorView k;
  ConstTensorView v;
  ConstTensorView log_decay;  ///< Of size 1, or with a value for each element of a key.
  ConstTensorView beta;       ///< Of size 1.
};

/// The gated delta rule of linear attention. The state has a row for each element of a value, and a column for each
/// of a key. For each token in turn:
///
///     state = state * exp(log_decay)
///     state = state + outer(beta * (v - state k), k)
///     out   = state q / sqrt(key size)
SYMFUSE_API void gated_delta(const Team& team, const TensorView& out, const TensorView& state,
                             const DeltaInputs& inputs, const RecurrentOptions& options = {});

/// All but `a` are fp32 [sequences, tokens, heads, size], with any strides but the last, which is 1.
struct ScanInputs {
  ConstTensorView x;
  ConstTensorView dt;  ///< Of size 1.
  ConstTensorView a;   ///< fp32 [heads, 1], or [heads, columns].
  /// These two may have fewer heads. Each then serves a run of neighbouring heads.
  ConstTensorView b;
  ConstTensorView c;
};

/// The selective scan of Mamba and Mamba-2. The state has a row for each element of `x`, and a column for each of `b`.
/// For each token in turn:
///
///     step  = softplus(dt)
///     state = state * exp(step * a) + outer(step * x, b)
///     out   = state c
SYMFUSE_API void selective_scan(const Team& team, const TensorView& out, const TensorView& state,
                                const ScanInputs& inputs, const RecurrentOptions& options = {});

}  // namespace symfuse
