#pragma once

#include <optional>
#include <vector>

#include "ops/slicing/batches.h"
#include "runtime/pipeline.h"
#include "symfuse/moe.h"

namespace symfuse::detail {

/// Opens a message.
struct alignas(16) MessageHeader {
  int64_t routes;
  int64_t first_row;
};

/// What a group's tokens take in a round, at most.
struct Demand {
  int64_t tokens = 0;  ///< In a message to another group.
  int64_t routes = 0;
  int64_t returned = 0;  ///< Result rows, from all other groups.
  int64_t kept = 0;      ///< From its own experts.
};

/// Cuts the batches into rounds that fit the workspace, and lays out what travels between groups in a round's buffer:
///
///     [message from group 0] ... [message from the last group] [result rows of this group's tokens]
///     message = [header] [routes] [their factors, if inputs are weighted] [tokens]
///
/// All PEs derive the same one.
class Schedule {
 public:
  struct Terms {
    int64_t num_experts;
    /// Of a token, and of a PE's columns of a result. Both are whole cache lines.
    int64_t token_bytes;
    int64_t result_bytes;
    /// Whether what a group sends to itself passes through the workspace too. If not, it takes private memory.
    bool own_rows_travel = false;
    Weighting weighting = Weighting::kOutput;
    int group_size = 1;
    bool same_tokens = false;
  };

  /// The workspace that other steps need, for the rounds as they are cut just now.
  using Besides = FunctionRef<int64_t()>;

  /// Reads each rank's `BatchSize` from the call's opening exchange.
  void learn(Collective& call, const Terms& terms);

  /// Collective, after that. Results that stay in their group may take as much private memory as the workspace has. If
  /// these batches could use more, this raises that to eight times as much, as far as all machines can spare it.
  void ask_for_private_memory(Collective& call);

  /// Takes the fewest rounds, from `fewest` on, that fit under any routing. Returns false if one token does not.
  bool fit_any_routing(Pipeline pipeline, int64_t fewest, Besides besides);

  /// Collective, after `fit_any_routing`. Tries fewer rounds, which fit this routing. `count` is this PE's part of its
  /// group's demand.
  void fit_this_routing(Collective& call, int64_t fewest, Besides besides, FunctionRef<Demand()> count);

  /// `learn` and `fit_any_routing`, for callers that need nothing besides. If it fails, all PEs throw.
  void plan(Collective& call, const Terms& terms, Pipeline pipeline);

  const Terms& terms() const { return terms_; }
  const Batches& batches() const { return batches_; }
  Pipeline pipeline() const { return pipeline_; }
  int64_t rounds() const { return batches_.rounds(); }
  bool is_counted() const { return is_counted_; }
  int64_t workspace_bytes() const { return buffer_bytes_ * pipeline_.buffers_for(rounds()); }

  /// Whether a group sends tokens and gets results. Where results answer tokens, one without tokens takes no part.
  bool is_source(int group) const { return !pipeline_.answered || batches_.of_group(group).tokens > 0; }

  /// Bounds for any routing of these batches, so that buffers of this size serve the next such call too.
  struct Bounds {
    int64_t tokens;      ///< In this group's pool.
    int64_t slots;       ///< Of those.
    int64_t rows;        ///< That a PE is asked for in a round.
    int64_t kept_bytes;  ///< Of results in a PE's private memory.
    int64_t sent_bytes;  ///< Of this PE's messages in a round.
  };
  const Bounds& bounds() const { return bounds_; }

  // Offsets in the workspace of a PE of the group `holder`.
  int64_t message(int64_t round, int holder, int source) const {
    return buffer(round) + messages_[source].header - (source > holder ? skipped(holder) : 0);
  }
  int64_t token(int64_t round, int holder, int source, int64_t position) const {
    return message(round, holder, source) + messages_[source].routes_bytes + position * terms_.token_bytes;
  }
  int64_t result(int64_t round, int holder, int64_t row) const {
    return buffer(round) + messages_.back().header - skipped(holder) + row * terms_.result_bytes;
  }

 private:
  struct Message {
    int64_t header;
    int64_t routes_bytes;  ///< With the header.
  };

  int64_t buffer(int64_t round) const { return pipeline_.buffer_of(round) * buffer_bytes_; }

  /// Where room is short, or there is no one else, a buffer leaves out its holder's own message.
  int64_t skipped(int holder) const {
    const bool skips = !terms_.own_rows_travel && (is_counted_ || batches_.groups() == 1);
    return skips ? messages_[holder + 1].header - messages_[holder].header : 0;
  }

  int64_t private_limit() const { return raised_limit_.value_or(limit_); }
  int64_t rows_for_a_token(int group) const;
  int64_t fewest_rounds() const;
  void assume_the_worst();
  /// Lays out `demands_`. Returns how many times over they fill the memory that there is.
  double lay_out(Besides besides);
  void note_bounds(int own_group);

  Terms terms_{};
  Batches batches_;
  Pipeline pipeline_;
  int64_t limit_ = 0;
  std::optional<int64_t> raised_limit_;  ///< For private memory.
  int64_t granted_bytes_ = 0;            ///< What it was last asked for. The machines are asked again for more.
  bool is_counted_ = false;
  std::vector<Demand> demands_;    ///< By group.
  std::vector<Demand> counted_;    ///< By rank.
  std::vector<Message> messages_;  ///< By group, and one for their end.
  int64_t buffer_bytes_ = 0;
  Bounds bounds_{};
};

}  // namespace symfuse::detail
