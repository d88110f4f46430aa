#pragma once

#include <cstdint>
#include <optional>

#include "symfuse/export.h"
#include "symfuse/team.h"
#include "symfuse/tensor.h"

namespace symfuse {

/// A score is `scale` times the product of a query and a key. The soft cap, the slope and the mask apply in that order.
struct AttentionOptions {
  /// Whether a query sees only positions up to its own. The last query has the last position, and so on backwards.
  bool causal = true;
  /// A query sees only positions that are less than this far from its own.
  std::optional<std::int64_t> window{};
  /// By default 1 over the square root of the keys' size.
  std::optional<float> scale{};
  /// Turns a score s into soft_cap * tanh(s / soft_cap).
  std::optional<float> soft_cap{};
  /// [heads], floats. ALiBi: a score loses its head's slope times the distance between the two positions.
  ConstTensorView slopes{};
  /// [heads], floats: one more score for each query, whose value is zero.
  ConstTensorView sinks{};
  /// [batch, heads, queries, positions], where all axes but the last broadcast. Floats are added to the scores. Minus
  /// infinity hides a position. So do the lowest fp32 and bf16, and a 0 in uint8.
  ConstTensorView mask{};
};

/// Collective, on CPUs. Every PE passes the same arguments, reads only its share of `k` and `v`, and gets all of `out`.
///
/// - `q`: [batch, heads, queries, key size]
/// - `k`: [batch, kv_heads, positions, key size], where `kv_heads` divides `heads`
/// - `v`: [batch, kv_heads, positions, value size]. It may be a view of `k`, as in latent attention.
/// - `out`: [batch, heads, queries, value size]
///
/// Each is fp32, fp16 or bf16, with any strides but the last, which is 1. A query that sees nothing gives zeros. With
/// one release and instruction set, a query's output depends on that query and on what it sees alone.
SYMFUSE_API void attention(const Team& team, const TensorView& out, const ConstTensorView& q, const ConstTensorView& k,
                           const ConstTensorView& v, const AttentionOptions& options = {});

}  // namespace symfuse
