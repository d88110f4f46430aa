#pragma once

#include <vector>

#include "base/pages.h"
#include "kernels/cpu/encoding.h"
#include "ops/moe/backend.h"
#include "ops/slicing/slices.h"

namespace symfuse::detail {

/// A group's pool in one round: its tokens, encoded, and their routing.
class TokenPool {
 public:
  /// In the workspace, a token has its ids and weights behind it.
  static int64_t pooled_bytes(const RowEncoder& encoder, int64_t slots) {
    return round_up(round_up(encoder.bytes(), 4) + 8 * slots, kCacheLine);
  }

  /// Makes room for this many tokens with this many slots in all.
  void reserve(int64_t tokens, int64_t slots);

  /// From `tokens` of this PE's batch. Those that need no encoding stay where they are.
  void take_own(Collective& call, const Batch& batch, Range tokens, const RowEncoder& encoder);

  /// Collective in the group. Each token gets `slots`, of which those that it lacks are empty.
  void take_from_group(const SliceExchange& exchange, int64_t round, const Batch& batch, int64_t slots,
                       const RowEncoder& encoder);

  const std::byte* token(int64_t index) const { return tokens_[index]; }
  const ConstTensorView& ids() const { return ids_; }
  const ConstTensorView& weights() const { return weights_; }

 private:
  int64_t most_tokens_ = 0;
  std::vector<const std::byte*> tokens_;
  ConstTensorView ids_;
  ConstTensorView weights_;
  Pages encoded_;
  std::vector<std::int32_t> pooled_ids_;
  std::vector<float> pooled_weights_;
};

}  // namespace symfuse::detail
