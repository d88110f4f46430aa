#pragma once

#include <vector>

#include "ops/slicing/batches.h"
#include "ops/slicing/lanes.h"
#include "runtime/pipeline.h"

namespace symfuse::detail {

/// The first and last steps of a sliced layer. The PEs of a group pool their tokens, and each ends up with some columns
/// of their outputs, which go to whoever brought the token. A PE without tokens is not waited for in the first step,
/// and does not wait in the last.
class SliceExchange {
 public:
  /// Of a token and of one PE's columns of its output. Both are whole cache lines.
  struct RowBytes {
    int64_t token;
    int64_t output;
  };

  /// Whether the first step, and the last, have anything to do.
  static bool pools_tokens(const Batches& batches) { return batches.group_size() > 1 && !batches.are_same(); }
  static bool joins_outputs(const Batches& batches) { return batches.group_size() > 1 || batches.are_same(); }

  /// The workspace that it takes.
  static int64_t bytes_for(const Batches& batches, RowBytes row_bytes, Pipeline pipeline);

  /// Outputs answer tokens, so `pipeline` is `answered` only if those are pooled.
  SliceExchange(Collective& call, const Batches& batches, RowBytes row_bytes, Pipeline pipeline, Address workspace);

  /// Has `write(token of this PE's batch, place)` fill in each of the round's, for the group to read.
  void offer_tokens(int64_t round, FunctionRef<void(int64_t token, std::byte* place)> write) const;
  /// Waits for the group's, and lists its pool.
  void await_tokens(int64_t round, std::vector<const std::byte*>& pool) const;

  /// Where this PE's columns belong, for the tokens that its group is home to.
  Lanes outputs(int64_t round) const;
  void offer_outputs(int64_t round) const;
  void await_outputs();
  /// Writes the round's rows of `out`, which has all of this PE's tokens. Its slices lie `offset` bytes into a row.
  void join_outputs(int64_t round, const TensorView& out, int64_t offset, int turn = 0) const;

  /// Whether it still waits for outputs that `rank` has not offered.
  bool awaits(int rank) const;

 private:
  struct Sizes {
    Sizes(const Batches& batches, RowBytes row_bytes);

    int64_t lane_rows = 0;
    int64_t tokens_bytes = 0;
    int64_t buffer_bytes = 0;
  };

  bool has_tokens(int rank) const { return batches_.of_rank(rank).tokens > 0; }
  Address buffer(int64_t round) const { return workspace_ + pipeline_.buffer_of(round) * sizes_.buffer_bytes; }
  Lanes tokens(int64_t round) const { return {group_, Channel::kSent, buffer(round), 0, row_bytes_.token}; }

  Collective& call_;
  const Batches& batches_;
  const RowBytes row_bytes_;
  const Pipeline pipeline_;
  const Address workspace_;
  const Sizes sizes_;
  const Circle group_;
  const Circle readers_;  ///< Of this PE's outputs: the group, or with the same tokens the whole team.
  int64_t rounds_awaited_ = 0;
};

}  // namespace symfuse::detail
