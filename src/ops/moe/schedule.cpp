#include "ops/moe/schedule.h"

#include <algorithm>
#include <cmath>

#include "base/resources.h"
#include "ops/moe/routing_plan.h"

namespace symfuse::detail {
namespace {

constexpr int64_t kRouteAndFactorBytes = sizeof(Route) + sizeof(float);

}  // namespace

void Schedule::learn(Collective& call, const Terms& terms) {
  terms_ = terms;
  limit_ = std::min(call.group().workspace_limit(), int64_t{1} << 48);
  batches_.learn(call, terms.group_size, terms.same_tokens);
  demands_.resize(batches_.groups());
  messages_.resize(batches_.groups() + 1);
  counted_.resize(call.size());
  buffer_bytes_ = 0;
  if (batches_.largest().tokens > 0) note_bounds(call.rank() / terms.group_size);
}

void Schedule::ask_for_private_memory(Collective& call) {
  if (bounds_.kept_bytes < limit_ || bounds_.kept_bytes <= granted_bytes_) return;
  int64_t spare = 0;
  call.together([&] { spare = available_memory() / 4 / call.group().members_on_this_machine(); });
  raised_limit_ = std::clamp(std::max(std::ranges::min(call.all_gather(spare)), granted_bytes_), limit_, 8 * limit_);
  note_bounds(call.rank() / terms_.group_size);
  granted_bytes_ = bounds_.kept_bytes;
}

/// A token meets an expert once, unless each slot weights its input.
int64_t Schedule::rows_for_a_token(int group) const {
  const int64_t slots = batches_.of_group(group).slots;
  return terms_.weighting == Weighting::kInput ? slots : std::min(slots, terms_.num_experts);
}

/// A round's plans take private memory for each slot, which narrow tokens would let grow past the workspace.
int64_t Schedule::fewest_rounds() const {
  const int64_t slots = (int64_t{1} << 19) / (batches_.are_same() ? 1 : batches_.groups() * batches_.group_size());
  const auto [tokens, most_slots] = batches_.largest();
  return ceil_div(tokens, std::max<int64_t>(1, slots / std::max<int64_t>(1, most_slots)));
}

void Schedule::assume_the_worst() {
  is_counted_ = false;
  const bool travels = batches_.groups() > 1 || terms_.own_rows_travel;
  for (int group = 0; group < batches_.groups(); ++group) {
    const int64_t tokens = batches_.home(group, 0).count;
    const int64_t rows = tokens * rows_for_a_token(group);
    const bool sends = travels && !batches_.are_same();
    demands_[group] = {sends ? tokens : 0, sends ? rows : 0, travels ? rows : 0, terms_.own_rows_travel ? 0 : rows};
  }
}

void Schedule::note_bounds(int own_group) {
  batches_.cut(fewest_rounds());
  assume_the_worst();
  const int64_t tokens = batches_.pool_size(own_group, 0);
  bounds_ = {tokens, tokens * batches_.of_group(own_group).slots, 0, 0, 0};
  for (int group = 0; group < batches_.groups(); ++group) {
    bounds_.rows += std::max(demands_[group].kept, demands_[group].returned);
    const int64_t for_one_token_each = terms_.group_size * rows_for_a_token(group) * terms_.result_bytes;
    const int64_t room = std::max(private_limit(), for_one_token_each);
    bounds_.kept_bytes = std::max(bounds_.kept_bytes, std::min(demands_[group].kept * terms_.result_bytes, room));
  }
  const Demand& own = demands_[own_group];
  const int64_t peers = batches_.groups() - 1;
  const int64_t copies = std::min(rows_for_a_token(own_group), peers);
  bounds_.sent_bytes = copies * std::min(own.tokens * terms_.token_bytes, limit_) + own.routes * kRouteAndFactorBytes +
                       2 * kCacheLine * peers;
}

double Schedule::lay_out(Besides besides) {
  const int64_t route_bytes = terms_.weighting == Weighting::kInput ? kRouteAndFactorBytes : sizeof(Route);
  int64_t offset = 0;
  for (int group = 0; group < batches_.groups(); ++group) {
    const Demand& demand = demands_[group];
    messages_[group] = {offset, round_up(int64_t{sizeof(MessageHeader)} + demand.routes * route_bytes, kCacheLine)};
    offset += messages_[group].routes_bytes + demand.tokens * terms_.token_bytes;
  }
  messages_.back() = {offset, 0};
  buffer_bytes_ = 0;
  int64_t kept = 0;
  for (int group = 0; group < batches_.groups(); ++group) {
    buffer_bytes_ = std::max(buffer_bytes_, result(0, group, demands_[group].returned));
    kept = std::max(kept, demands_[group].kept);
  }
  const bool can_shrink = rounds() < batches_.largest().tokens;
  const auto share_of = [](int64_t bytes, int64_t room) {
    return static_cast<double>(bytes) / static_cast<double>(room);
  };
  return std::max(share_of(workspace_bytes() + besides(), limit_),
                  can_shrink ? share_of(kept * terms_.result_bytes, private_limit()) : 0);
}

bool Schedule::fit_any_routing(Pipeline pipeline, int64_t fewest, Besides besides) {
  pipeline_ = pipeline;
  return batches_.cut_to_fit(std::max(fewest, fewest_rounds()), [&] {
    assume_the_worst();
    return lay_out(besides) <= 1;
  });
}

void Schedule::fit_this_routing(Collective& call, int64_t fewest, Besides besides, FunctionRef<Demand()> count) {
  const int64_t for_any_routing = rounds();
  for (int64_t tried = std::max(fewest, fewest_rounds()); tried < for_any_routing;) {
    batches_.cut(tried);
    const Demand own = count();
    call.all_gather_bytes(std::as_writable_bytes(std::span(counted_)), std::as_bytes(std::span(&own, 1)));
    std::ranges::fill(demands_, Demand{});
    for (int rank = 0; rank < call.size(); ++rank) {
      Demand& sum = demands_[rank / terms_.group_size];
      const auto [tokens, routes, returned, kept] = counted_[rank];
      sum = {sum.tokens + tokens, sum.routes + routes, sum.returned + returned, sum.kept + kept};
    }
    is_counted_ = true;
    const double fill = lay_out(besides);
    if (fill <= 1) return;
    tried = std::max(tried + 1, static_cast<int64_t>(std::ceil(static_cast<double>(tried) * fill)));
  }
  if (is_counted_) fit_any_routing(pipeline_, for_any_routing, besides);
}

void Schedule::plan(Collective& call, const Terms& terms, Pipeline pipeline) {
  learn(call, terms);
  if (batches_.largest().tokens > 0 && !fit_any_routing(pipeline, 1, [] { return 0; }))
    call.workspace_room(workspace_bytes());
}

}  // namespace symfuse::detail
