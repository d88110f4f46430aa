#pragma once

#include "ops/moe/routing_plan.h"
#include "ops/moe/schedule.h"

namespace symfuse::detail {

/// The traffic of a schedule's rounds: tokens out to their experts' PEs, and results back.
class Exchange {
 public:
  /// Turns a row of x into the bytes that travel, using `scratch` if it must.
  using Encode = FunctionRef<std::span<const std::byte>(const std::byte* row, std::byte* scratch)>;

  /// A row that a peer asked this PE for.
  struct Request {
    int rank;
    int64_t local_expert;
    const std::byte* token;
    int64_t result_row;
  };

  /// Collective.
  Exchange(Collective& call, const Schedule& schedule)
      : call_(call), schedule_(schedule), workspace_(call.workspace(schedule.workspace_bytes())) {}

  int pe_of(int rank) const { return call_.group().pes()[rank]; }
  Address result(int64_t round, int64_t row) const { return workspace_ + schedule_.result(round, row); }

  void send_tokens(int64_t round, const RoutingPlan& plan, const ConstTensorView& x, Encode encode) const;
  void await_tokens() const { call_.await_all(Channel::kSent); }

  /// By source, and then by token.
  void for_each_request(int64_t round, FunctionRef<void(const Request&)> visit) const;

  /// Says that all of this PE's results for the round have been put.
  void signal_results() const { call_.signal_all(Channel::kReturned); }

  /// Waits for the results, and writes each token's weighted sum of them, in slot order.
  void combine(int64_t round, const RoutingPlan& plan, const TensorView& out,
               const ConstTensorView& expert_weights) const;

 private:
  Collective& call_;
  const Schedule& schedule_;
  const Address workspace_;
};

}  // namespace symfuse::detail
