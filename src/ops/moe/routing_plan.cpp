#include "ops/moe/routing_plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/tensors.h"
#include "ops/moe/check.h"

namespace symfuse::detail {

void Quota::agree(Collective& call, const ConstTensorView& ids, const ExpertMap& experts, int64_t capacity) {
  refused_ = 0;
  left_.assign(capacity > 0 ? experts.size() : 0, 0);
  if (capacity == 0) return;
  for (int64_t token = 0; token < ids.size(0); ++token) {
    for (int64_t slot = 0; slot < ids.size(1); ++slot) {
      if (const int64_t id = expert_id(ids, token, slot); id >= 0) ++left_[id];
    }
  }
  wanted_.resize(call.size() * left_.size());
  call.all_gather_bytes(std::as_writable_bytes(std::span(wanted_)), std::as_bytes(std::span(left_)));

  // Every PE replays every owner's queue, so a slot that would be turned away is never sent.
  room_.assign(call.size(), capacity);
  for (int64_t expert = 0; expert < experts.size(); ++expert) {
    int64_t& room = room_[experts.owner[expert]];
    for (int rank = 0; rank < call.size(); ++rank) {
      const int64_t served = std::min(room, wanted_[rank * experts.size() + expert]);
      room -= served;
      if (rank == call.rank()) left_[expert] = served;
    }
  }
}

void RoutingPlan::build(const ConstTensorView& ids, Range tokens, const ExpertMap& experts, Quota& quota,
                        const ConstTensorView* input_weights) {
  tokens_ = tokens;
  slots_ = ids.size(1);
  // Room for the worst routing, so that another batch of this size allocates nothing.
  rows_.resize(tokens.count * slots_);
  routes_.resize(rows_.size());
  factors_.resize(input_weights != nullptr ? rows_.size() : 0);
  deliveries_.resize(rows_.size());
  first_delivery_.resize(tokens.count + 1);
  count_rows(ids, experts, quota);
  assign_rows(experts);
  if (input_weights != nullptr) assign_factors(*input_weights);
}

/// Leaves each slot's expert in `rows_`, and where the rows of each rank and each expert begin.
void RoutingPlan::count_rows(const ConstTensorView& ids, const ExpertMap& experts, Quota& quota) {
  first_row_.assign(experts.pes + 1, 0);
  next_row_.assign(experts.size(), 0);
  expert_visits_.assign(experts.size(), {});
  for (std::int32_t token = 0; token < tokens_.count; ++token) {
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const int64_t id = expert_id(ids, tokens_.first + token, slot);
      const bool served = id >= 0 && quota.take(id);
      rows_[token * slots_ + slot] = served ? static_cast<std::int32_t>(id) : kNoRow;
      if (served && needs_row(expert_visits_[id], token)) ++next_row_[id];
    }
  }
  for (int64_t id = 0; id < experts.size(); ++id) {
    std::int32_t& rows_so_far = first_row_[experts.owner[id] + 1];
    const std::int32_t rows = std::exchange(next_row_[id], rows_so_far);
    rows_so_far += rows;
  }
  std::partial_sum(first_row_.begin(), first_row_.end(), first_row_.begin());
}

void RoutingPlan::assign_rows(const ExpertMap& experts) {
  expert_visits_.assign(experts.size(), {});
  rank_visits_.assign(experts.pes, {});
  std::int32_t deliveries = 0;
  for (std::int32_t token = 0; token < tokens_.count; ++token) {
    for (std::int32_t& entry : std::span(rows_).subspan(token * slots_, slots_)) {
      if (entry == kNoRow) continue;
      const std::int32_t expert = entry;
      const int rank = experts.owner[expert];
      Visit& at_rank = rank_visits_[rank];
      if (std::exchange(at_rank.token, token) != token) deliveries_[deliveries++] = {rank, ++at_rank.index};
      Visit& at_expert = expert_visits_[expert];
      if (needs_row(at_expert, token)) {
        at_expert.index = first_row_[rank] + next_row_[expert]++;
        routes_[at_expert.index] = {at_rank.index, experts.local_index[expert]};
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
      factors_[row] = load_float(row_of(input_weights, tokens_.first + token), input_weights.dtype(),
                                 slot * input_weights.stride(1));
    }
  }
}

}  // namespace symfuse::detail
