#pragma once

#include "kernels/cpu/attention/states.h"
#include "ops/attention/problem.h"
#include "ops/attention/shards.h"
#include "ops/slicing/lanes.h"

namespace symfuse::detail {

/// What the PEs pass each other in one round of attention. A *row* is one of a KV head's queries in that round.
///
/// The owners of a shared head divide its rows among them. Each sends the others a state for every row of theirs and
/// every subtree of its own, and merges those that it gets. Then all PEs gather the outputs.
class AttentionExchange {
 public:
  /// The workspace that each token of a round takes, in bytes.
  struct Sizes {
    Sizes(const Collective& call, const AttentionProblem& problem, const ShardMap& shards);

    int64_t total() const { return outputs + outbox + inbox_slots * inbox_slot; }

    int64_t outputs = 0;
    int64_t outbox = 0;
    /// For the states that are sent, because the reader does not map the writer.
    int64_t inbox_slots = 0;
    int64_t inbox_slot = 0;
  };

  AttentionExchange(Collective& call, const AttentionProblem& problem, const ShardMap& shards, const Sizes& sizes,
                    Range tokens, Address buffer);

  /// The rows of `head` that `rank` finishes.
  Range rows_of(int rank, int64_t head) const {
    const Range owners = shards_.owners(head);
    return even_part(rows_, owners.count, rank - owners.first);
  }

  /// Where this PE's states of a shared head belong, for all rows.
  States outbox(int64_t head, int subtree) const;
  /// Returns when the others' have arrived.
  void swap_states() const;
  /// Those of `writer`, for this PE's rows. They may be overwritten.
  States states_from(int writer, int64_t head, int subtree) const;

  /// Where the others find an output that this PE has finished.
  std::byte* output(int64_t head, int64_t row) const { return outputs_.own_row(head * rows_ + row); }
  /// Copies the others' outputs to their places.
  void gather_outputs() const;

 private:
  Range outputs_of(int rank) const;
  Address in_outbox(int writer, int64_t head, int64_t row) const;
  Address in_inbox(int writer) const;
  States states_at(std::byte* rows, int writer, int64_t head, int subtree) const;

  Collective& call_;
  const AttentionProblem& problem_;
  const ShardMap& shards_;
  const Sizes& sizes_;
  const Range tokens_;
  const int64_t rows_;
  const Circle team_;
  const Address outbox_;
  const Lanes outputs_;
};

}  // namespace symfuse::detail
