#include "ops/moe/quota.h"

#include <algorithm>

#include "ops/moe/check.h"

namespace symfuse::detail {

ConstTensorView Quota::apply(Collective& call, const ConstTensorView& ids, const ExpertMap& experts,
                             const MoeOptions& options) {
  refused_ = 0;
  if (options.capacity == 0) return ids;
  left_.assign(experts.size(), 0);
  served_.clear();
  for (int64_t token = 0; token < ids.size(0); ++token) {
    for (int64_t slot = 0; slot < ids.size(1); ++slot) {
      const std::int32_t id = served_.emplace_back(expert_id(ids, token, slot));
      if (id >= 0) ++left_[id];
    }
  }
  share_out(call, experts, options);
  for (std::int32_t& id : served_) {
    if (id < 0 || left_[id]-- > 0) continue;
    id = -1;
    ++refused_;
  }
  return {served_.data(), ids.shape()};
}

/// Every PE replays every owner's queue.
void Quota::share_out(Collective& call, const ExpertMap& experts, const MoeOptions& options) {
  const int sources = options.same_tokens ? 1 : call.size();
  wanted_ = left_;
  wanted_.resize(sources * left_.size());
  if (sources > 1) call.all_gather_bytes(std::as_writable_bytes(std::span(wanted_)), std::as_bytes(std::span(left_)));
  room_.assign(experts.groups, options.capacity);
  for (int64_t expert = 0; expert < experts.size(); ++expert) {
    int64_t& room = room_[experts.owner[expert]];
    for (int source = 0; source < sources; ++source) {
      const int64_t served = std::min(room, wanted_[source * experts.size() + expert]);
      room -= served;
      if (source == call.rank() % sources) left_[expert] = served;
    }
  }
}

}  // namespace symfuse::detail
