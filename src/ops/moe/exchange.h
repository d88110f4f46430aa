#pragma once

#include <array>
#include <vector>

#include "base/pages.h"
#include "ops/moe/routing_plan.h"
#include "ops/moe/schedule.h"
#include "runtime/circle.h"

namespace symfuse::detail {

/// The traffic between groups in a schedule's rounds: tokens out to their experts, and results back. A PE deals only
/// with those that have its own place in their group, and so its columns of the results. What stays in the group does
/// not pass through the workspace.
class Exchange {
 public:
  /// A token of a plan, as it travels.
  using TokenAt = FunctionRef<const std::byte*(int64_t token)>;

  /// A row among the results of a group's tokens.
  struct Origin {
    int group;
    int64_t row;
  };

  /// A row that this PE is asked for.
  struct Request {
    Origin origin;
    int64_t local_expert;
    const std::byte* token;
    float factor;  ///< Of the token.
  };
  using Visit = FunctionRef<void(const Request&)>;

  /// Collective. The schedule's buffers begin at `workspace`.
  Exchange(Collective& call, const Schedule& schedule, Address workspace);

  /// Each token has `bytes`.
  void send_tokens(int64_t round, const RoutingPlan& plan, TokenAt token_at, int64_t bytes) const;
  void await_tokens() const;

  /// By source, and then as in its plan. `plan` and `token_at` are this PE's own.
  void for_each_request(int64_t round, const RoutingPlan& plan, TokenAt token_at, Visit visit) const;
  /// Spoils the tokens that `for_each_request` showed, so that their sources write the next ones faster.
  void hand_back_requests(int64_t round) const;
  /// Those in a plan that this PE has made itself.
  void for_each_request_in(const RoutingPlan& plan, TokenAt token_at, Visit visit) const;

  /// Has `compute` write a result for each of `origins`, and sends them there. It gets a place for each: in the
  /// origin's own memory if that is mapped, or else in a parcel, which travels while the next one is computed. Rows for
  /// one group that follow each other there are one message. `most_rows` bounds the size of `origins` in this call.
  void return_results(int64_t round, std::span<const Origin> origins, int64_t most_rows,
                      FunctionRef<void(std::span<std::byte* const> places)> compute);

  /// Says that all of this PE's results for the round have been put.
  void signal_results() const;

  /// Waits for the results, and writes each token's weighted sum of them to a row of `out`, in slot order. `out` and
  /// `weights` have the plan's tokens. The results are fp32, or in the type of `out`.
  void combine(int64_t round, const RoutingPlan& plan, DType result_type, const TensorView& out,
               const ConstTensorView& weights) const;

  /// Whether, before it combines `round`, it waits for results that `rank` has not sent.
  bool awaits(int rank, int64_t round) const;

 private:
  struct Memory {
    Pages kept;  ///< The results of this group's own experts.
    int64_t agreed_bytes = 0;

    // What is gathered here on its way to the PEs that are not mapped.
    std::array<Pages, 2> tokens;   ///< For each of the pipeline's buffers.
    std::array<Pages, 2> results;  ///< In turn.
    std::vector<std::byte*> places;
    std::vector<std::byte*> first_token;  ///< By group.
    std::vector<int64_t> counts;          ///< By group.
    std::vector<Origin> sorted;
  };

  Address result(int64_t round, Origin origin) const {
    return workspace_ + schedule_.result(round, origin.group, origin.row);
  }
  std::byte* kept(int64_t row) const { return memory_.kept.data() + row * schedule_.terms().result_bytes; }
  void write_routes(int64_t round, const RoutingPlan& plan) const;

  Collective& call_;
  const Schedule& schedule_;
  const Address workspace_;
  const Circle rail_;
  const int me_ = rail_.me();
  Memory& memory_ = call_.state<Memory>();
  int turn_ = 0;
};

}  // namespace symfuse::detail
