#pragma once

#include <algorithm>
#include <vector>

#include "base/arithmetic.h"
#include "runtime/collective.h"
#include "symfuse/moe.h"

namespace symfuse::detail {

/// What each PE tells the others about its batch.
struct BatchSize {
  int64_t tokens;
  int64_t slots;
};

/// The sizes of what travels. Both are whole cache lines.
struct RowBytes {
  int64_t token;
  int64_t result;
};

/// Opens a message.
struct alignas(16) MessageHeader {
  int64_t routes;
  int64_t first_row;
};

/// Cuts the batches into rounds that fit the workspace under any routing, and lays out a round's buffer:
///
///     [message from rank 0] ... [message from the last rank] [result rows of this PE's tokens]
///     message = [header] [routes] [their factors, if inputs are weighted] [tokens]
///
/// It depends only on the batch sizes, so all PEs derive the same one. Several rounds alternate between two buffers.
class Schedule {
 public:
  /// Reads each rank's `BatchSize` from the call's opening exchange. Throws, on all PEs, if one token does not fit.
  /// Over a network, tokens travel while earlier rounds are computed, so it makes a few even if one would fit: as long
  /// as the average expert gets `ample_rows` in each, if that is given.
  void plan(Collective& call, int64_t num_experts, RowBytes row_bytes, int64_t ample_rows = 0,
            Weighting weighting = Weighting::kOutput);

  int64_t rounds() const { return rounds_; }
  Weighting weighting() const { return weighting_; }
  RowBytes row_bytes() const { return row_bytes_; }
  int64_t workspace_bytes() const { return buffer_bytes_ * (rounds_ > 1 ? 2 : 1); }

  /// The tokens that `rank` sends in `round`.
  Range tokens(int rank, int64_t round) const { return even_part(batches_[rank].tokens, rounds_, round); }

  /// The most tokens that `rank` sends in one round, counting each once for every PE that it goes to.
  int64_t most_deliveries(int rank) const {
    return tokens(rank, 0).count * std::min({batches_[rank].slots, num_experts_, std::ssize(batches_)});
  }

  /// The most rows that a PE can be asked for in one round.
  int64_t most_rows() const { return most_rows_; }

  // Offsets in the workspace.
  int64_t message(int64_t round, int rank) const { return buffer(round) + messages_[rank].header; }
  int64_t token(int64_t round, int rank, int64_t position) const {
    return buffer(round) + messages_[rank].tokens + position * row_bytes_.token;
  }
  int64_t result(int64_t round, int64_t row) const { return buffer(round) + results_ + row * row_bytes_.result; }

 private:
  struct Message {
    int64_t header;
    int64_t tokens;
  };

  int64_t buffer(int64_t round) const { return round % 2 * buffer_bytes_; }

  /// Lays out the buffer for this many rounds, and returns the workspace that they need.
  int64_t lay_out(int64_t rounds);

  std::vector<BatchSize> batches_;
  int64_t num_experts_ = 0;
  Weighting weighting_ = Weighting::kOutput;
  RowBytes row_bytes_{};
  int64_t rounds_ = 0;
  std::vector<Message> messages_;
  int64_t results_ = 0;
  int64_t buffer_bytes_ = 0;
  int64_t most_rows_ = 0;
};

}  // namespace symfuse::detail
