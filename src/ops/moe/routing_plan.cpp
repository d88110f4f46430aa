#include "ops/moe/routing_plan.h"

#include <utility>

#include "ops/moe/check.h"

namespace symfuse::detail {

void RoutingPlan::reserve(int64_t tokens, int64_t slots) {
  const auto make_room = [&](auto&... lists) { (lists.reserve(slots), ...); };
  make_room(rows_, routes_, factors_, token_of_row_, deliveries_);
  first_delivery_.reserve(tokens + 1);
}

void RoutingPlan::build(const ConstTensorView& ids, Range tokens, const ExpertMap& experts, int source,
                        Weighting weighting, const ConstTensorView& weights) {
  source_ = source;
  weighs_inputs_ = weighting == Weighting::kInput;
  tokens_ = tokens;
  slots_ = ids.size(1);
  // Room for the worst routing, so that another batch of this size allocates nothing.
  rows_.resize(tokens.count * slots_);
  routes_.resize(rows_.size());
  factors_.resize(weighs_inputs_ && is_given(weights) ? rows_.size() : 0);
  token_of_row_.resize(rows_.size());
  deliveries_.resize(rows_.size());
  first_delivery_.resize(tokens.count + 1);
  count_rows(ids, experts);
  assign_rows(experts);
  if (!factors_.empty()) assign_factors(weights);
}

/// Leaves each slot's expert in `rows_`, and where the rows of each group and each expert begin.
void RoutingPlan::count_rows(const ConstTensorView& ids, const ExpertMap& experts) {
  rows_from_.assign(experts.groups, {});
  next_row_.assign(experts.size(), 0);
  expert_visits_.assign(experts.size(), {});
  for (std::int32_t token = 0; token < tokens_.count; ++token) {
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const auto id = static_cast<std::int32_t>(expert_id(ids, tokens_.first + token, slot));
      rows_[token * slots_ + slot] = id >= 0 ? id : kNoRow;
      if (id >= 0 && needs_row(expert_visits_[id], token)) ++next_row_[id];
    }
  }
  for (int64_t id = 0; id < experts.size(); ++id) {
    int64_t& rows_so_far = rows_from_[experts.owner[id]].count;
    const std::int32_t rows = std::exchange(next_row_[id], static_cast<std::int32_t>(rows_so_far));
    rows_so_far += rows;
  }
  int64_t end = 0;
  for (int step = 1; step <= experts.groups; ++step) {
    Range& rows = rows_from_[(source_ + step) % experts.groups];
    rows.first = std::exchange(end, end + rows.count);
  }
}

void RoutingPlan::assign_rows(const ExpertMap& experts) {
  expert_visits_.assign(experts.size(), {});
  group_visits_.assign(experts.groups, {});
  std::int32_t deliveries = 0;
  for (std::int32_t token = 0; token < tokens_.count; ++token) {
    for (std::int32_t& entry : std::span(rows_).subspan(token * slots_, slots_)) {
      if (entry == kNoRow) continue;
      const std::int32_t expert = entry;
      const int group = experts.owner[expert];
      Visit& at_group = group_visits_[group];
      if (std::exchange(at_group.token, token) != token) deliveries_[deliveries++] = {group, ++at_group.index};
      Visit& at_expert = expert_visits_[expert];
      if (needs_row(at_expert, token)) {
        at_expert.index = static_cast<std::int32_t>(first_row(group)) + next_row_[expert]++;
        token_of_row_[at_expert.index] = token;
        routes_[at_expert.index] = {at_group.index, experts.local_index[expert]};
      }
      entry = at_expert.index;
    }
    first_delivery_[token + 1] = deliveries;
  }
}

void RoutingPlan::assign_factors(const ConstTensorView& input_weights) {
  for (int64_t token = 0; token < tokens_.count; ++token) {
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const int64_t row = rows(token)[slot];
      if (row == kNoRow) continue;
      factors_[row] = expert_weight(input_weights, tokens_.first + token, slot);
    }
  }
}

}  // namespace symfuse::detail
