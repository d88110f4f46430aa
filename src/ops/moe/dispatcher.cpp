#include <algorithm>
#include <cstring>
#include <utility>

#include "base/errors.h"
#include "base/overlap.h"
#include "base/tensors.h"
#include "ops/moe/check.h"
#include "ops/moe/exchange.h"
#include "ops/moe/quota.h"
#include "symfuse/dispatch.h"

namespace symfuse {

using namespace detail;

class Dispatcher::Impl {
 public:
  Impl(Team team, DispatchConfig config) : team_(std::move(team)), config_(std::move(config)) {
    Collective::run(Group::of(team_), "Dispatcher", [&](Collective& call) {
      call.open([&](Signature& signature) {
        check_compute_float("dtype", config_.dtype);
        check_width("hidden_size", config_.hidden_size);
        map_ = {config_.placement, config_.num_experts, call.size(), call.rank()};
        require(map_.group_size == 1, "the placement is sliced, and a Dispatcher takes only whole experts");
        signature.add("num_experts", config_.num_experts).add("hidden_size", config_.hidden_size);
        signature.add("dtype", name_of(config_.dtype)).add("placement hash", map_.fingerprint);
      });
      number_ = call.state<Count>().made++;
    });
  }

  Dispatched dispatch(const ConstTensorView& x, const ConstTensorView& expert_ids, const MoeOptions& options) {
    Collective::run(Group::of(team_), "dispatch", [&](Collective& call) {
      BatchSize size{};
      call.open([&](Signature& signature) {
        check_tokens(x, expert_ids, config_.dtype, config_.hidden_size, options);
        check_id_range(expert_ids, config_.num_experts);
        require(!options.same_tokens, "same_tokens is set, which a Dispatcher does not support");
        const TensorView replaced(tokens_.data(), DType::kUInt8, {tokens_.size()});
        check_apart({{"the rows that this call replaces", replaced}}, {{"x", x}, {"expert_ids", expert_ids}});
        size = {x.size(0), expert_ids.size(1)};
        signature.add("dispatcher", number_)
            .add("capacity", options.capacity)
            .carry(std::as_bytes(std::span(&size, 1)));
      });
      batch_.reset();
      plan(call, expert_ids, options);
      call.together([&] {
        if (rows() * row_bytes() > tokens_.size())
          tokens_.reserve((rows() + rows() / 4) * row_bytes(), "the dispatched tokens");
        if (static_cast<std::size_t>(rows()) <= arrivals_.capacity()) return;
        arrivals_.reserve(rows() + rows() / 4);
        origins_.reserve(arrivals_.capacity());
      });
      move_tokens(call, x);
      batch_ = size;
    });
    return {{tokens_.data(), config_.dtype, {rows(), config_.hidden_size}}, expert_offsets_, quota_.refused()};
  }

  void combine(const TensorView& out, const ConstTensorView& results, const ConstTensorView& expert_weights) {
    Collective::run(Group::of(team_), "combine", [&](Collective& call) {
      call.open([&](Signature& signature) {
        require(batch_.has_value(), "nothing has been dispatched");
        check_rows("results", results, config_.dtype, {rows(), config_.hidden_size});
        check_outputs(out, expert_weights, config_.dtype, config_.hidden_size, {batch_->tokens, batch_->slots});
        check_apart({{"out", out}}, {{"results", results}, {"expert_weights", expert_weights}});
        signature.add("dispatcher", number_);
      });
      if (schedule_.rounds() == 0) return;
      Exchange exchange = open_exchange(call);
      const int64_t parcel_rows = std::max<int64_t>(1, 4 * kMiB / (row_bytes() + kCacheLine));
      for (int64_t round = 0; round < schedule_.rounds(); ++round) {
        for (int64_t done = 0; done < rows_of_round(round).count; done += parcel_rows) {
          const Range rows = rows_of_round(round).part(done, parcel_rows);
          exchange.return_results(round, std::span(origins_).subspan(rows.first, rows.count), parcel_rows,
                                  [&](std::span<std::byte* const> places) {
                                    for_each_row(call, rows, "return results", [&](int64_t row) {
                                      std::memcpy(places[row - rows.first], row_of(results, arrivals_[row].index),
                                                  row_bytes());
                                    });
                                  });
        }
        exchange.signal_results();
        const Range tokens = plans_[round].tokens();
        exchange.combine(round, plans_[round], config_.dtype, rows_of(out, tokens), rows_of(expert_weights, tokens));
      }
    });
  }

 private:
  struct Count {
    int64_t made = 0;
  };

  /// Row `index` of the dispatched tokens, and where it arrived.
  struct Arrival {
    int64_t index;
    const std::byte* token;
  };

  int64_t row_bytes() const { return config_.hidden_size * size_of(config_.dtype); }
  int64_t rows() const { return expert_offsets_.back(); }

  Exchange open_exchange(Collective& call) const {
    return {call, schedule_, call.size() > 1 ? call.workspace(schedule_.workspace_bytes()) : Address{}};
  }

  /// Plans all rounds and exchanges the counts, so that each row's place is known before the first one arrives.
  void plan(Collective& call, const ConstTensorView& expert_ids, const MoeOptions& options) {
    const int64_t padded = round_up(row_bytes(), kCacheLine);
    schedule_.plan(call, {map_.size(), padded, padded}, Pipeline{});  // Each way is a call of its own.
    const ConstTensorView ids = quota_.apply(call, expert_ids, map_, options);
    plans_.resize(std::max<std::size_t>(plans_.size(), schedule_.rounds()));
    const int64_t most_held = std::ranges::max(map_.held);
    const int64_t per_source = call.size() * most_held;
    sent_.assign(per_source, 0);
    for (int64_t round = 0; round < schedule_.rounds(); ++round) {
      plans_[round].build(ids, schedule_.batches().tokens(call.rank(), round), map_, call.rank());
      for (int rank = 0; rank < call.size(); ++rank) {
        for (const Route route : plans_[round].routes(rank)) ++sent_[rank * most_held + route.local_expert];
      }
    }
    all_sent_.resize(call.size() * per_source);
    call.all_gather_bytes(std::as_writable_bytes(std::span(all_sent_)), std::as_bytes(std::span(sent_)));

    expert_offsets_.assign(1, 0);
    next_row_.clear();
    for (int64_t expert = 0; expert < std::ssize(map_.mine); ++expert) {
      int64_t row = expert_offsets_.back();
      for (int source = 0; source < call.size(); ++source) {
        next_row_.push_back(row);
        row += all_sent_[source * per_source + call.rank() * most_held + expert];
      }
      expert_offsets_.push_back(row);
    }
  }

  void move_tokens(Collective& call, const ConstTensorView& x) {
    arrivals_.clear();
    origins_.clear();
    first_arrival_.assign(1, 0);
    if (schedule_.rounds() == 0) return;
    const Exchange exchange = open_exchange(call);
    for (int64_t round = 0; round < schedule_.rounds(); ++round) {
      const auto token_at = [&](int64_t token) { return row_of(x, token); };
      exchange.send_tokens(round, plans_[round], token_at, row_bytes());
      exchange.await_tokens();
      exchange.for_each_request(round, plans_[round], token_at, [&](const Exchange::Request& request) {
        const int64_t index = next_row_[request.local_expert * call.size() + request.origin.group]++;
        arrivals_.push_back({index, request.token});
        origins_.push_back(request.origin);
      });
      first_arrival_.push_back(std::ssize(arrivals_));
      for_each_row(call, rows_of_round(round), "sort tokens", [&](int64_t row) {
        std::memcpy(tokens_.data() + arrivals_[row].index * row_bytes(), arrivals_[row].token, row_bytes());
      });
      exchange.hand_back_requests(round);
    }
  }

  /// In the order of arrival.
  Range rows_of_round(int64_t round) const {
    return {first_arrival_[round], first_arrival_[round + 1] - first_arrival_[round]};
  }

  void for_each_row(Collective& call, Range rows, std::string_view step, FunctionRef<void(int64_t row)> visit) const {
    call.job().pool().parallel_ranges(rows.count, 64 * kKiB / row_bytes(), [&](Range part, std::byte* /*scratch*/) {
      const Traced traced(call.tracer(), Activity::kTransfer, step);
      for (int64_t row = part.first; row < part.end(); ++row) visit(rows.first + row);
    });
  }

  const Team team_;
  const DispatchConfig config_;
  ExpertMap map_;
  int64_t number_ = 0;

  // The batch that it holds.
  std::optional<BatchSize> batch_;
  Schedule schedule_;
  Quota quota_;
  std::vector<RoutingPlan> plans_;  ///< By round.
  std::vector<int64_t> sent_;       ///< Rows, by [owner][its expert].
  std::vector<int64_t> all_sent_;   ///< The same of every source.
  std::vector<int64_t> next_row_;   ///< By [local expert][source].
  std::vector<int64_t> expert_offsets_;
  std::vector<Arrival> arrivals_;
  std::vector<Exchange::Origin> origins_;  ///< Where the result of each belongs.
  std::vector<int64_t> first_arrival_;     ///< By round.
  Pages tokens_;
};

Dispatcher::Dispatcher(const Team& team, const DispatchConfig& config) : impl_(std::make_unique<Impl>(team, config)) {}
Dispatcher::Dispatcher(Dispatcher&&) noexcept = default;
Dispatcher& Dispatcher::operator=(Dispatcher&&) noexcept = default;
Dispatcher::~Dispatcher() = default;

Dispatched Dispatcher::dispatch(const ConstTensorView& x, const ConstTensorView& expert_ids,
                                const MoeOptions& options) {
  require(impl_ != nullptr, "this Dispatcher has been moved from");
  return impl_->dispatch(x, expert_ids, options);
}

void Dispatcher::combine(const TensorView& out, const ConstTensorView& results, const ConstTensorView& expert_weights) {
  require(impl_ != nullptr, "this Dispatcher has been moved from");
  impl_->combine(out, results, expert_weights);
}

}  // namespace symfuse
