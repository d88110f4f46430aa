#pragma once

#include <array>
#include <vector>

#include "base/pages.h"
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
    float factor;  ///< Of the token.
  };

  /// Collective.
  Exchange(Collective& call, const Schedule& schedule)
      : call_(call), schedule_(schedule), workspace_(call.workspace(schedule.workspace_bytes())) {}

  void send_tokens(int64_t round, const RoutingPlan& plan, const ConstTensorView& x, Encode encode) const;
  void await_tokens() const { call_.await_all(Channel::kSent); }

  /// By source, and then by token.
  void for_each_request(int64_t round, FunctionRef<void(const Request&)> visit) const;

  /// A row among the results of `rank`'s tokens.
  struct Origin {
    int rank;
    int64_t row;
  };

  /// Has `compute` write a result for each of `origins`, and sends them there. It gets a place for each: in the
  /// origin's own memory if that is mapped, or else in a parcel, which travels while the next one is computed. Rows for
  /// one rank that follow each other there are one message. `most_rows` bounds the size of `origins` in this call.
  void return_results(int64_t round, std::span<const Origin> origins, int64_t most_rows,
                      FunctionRef<void(std::span<std::byte* const> places)> compute);

  /// Says that all of this PE's results for the round have been put.
  void signal_results() const { call_.signal_all(Channel::kReturned); }

  /// Waits for the results, and writes each token's weighted sum of them, in slot order.
  void combine(int64_t round, const RoutingPlan& plan, const TensorView& out,
               const ConstTensorView& expert_weights) const;

 private:
  /// What is gathered here on its way to the PEs that are not mapped.
  struct Parcels {
    std::array<Pages, 2> tokens;   ///< By the round's parity.
    std::array<Pages, 2> results;  ///< In turn.
    std::vector<std::byte*> places;
    std::vector<std::byte*> first_token;  ///< By rank.
    std::vector<int64_t> counts;          ///< By rank.
    std::vector<Origin> sorted;
  };

  int pe_of(int rank) const { return call_.group().pes()[rank]; }
  Address result(int64_t round, int64_t row) const { return workspace_ + schedule_.result(round, row); }
  std::byte* mapped(int rank, Address address) const {
    return call_.job().transport().peer_pointer(pe_of(rank), address);
  }

  Collective& call_;
  Parcels& parcels_ = call_.state<Parcels>();
  int turn_ = 0;
  const Schedule& schedule_;
  const Address workspace_;
};

}  // namespace symfuse::detail
