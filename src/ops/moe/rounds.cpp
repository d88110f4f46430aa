#include "ops/moe/rounds.h"

#include <algorithm>

#include "ops/moe/tokens.h"

namespace symfuse::detail {

Rounds::Rounds(Collective& call, Schedule& schedule, RoutingPlan& spare, const ExpertMap& map, const Experts& experts,
               const ConstTensorView& ids)
    : call_(call),
      schedule_(schedule),
      batches_(schedule.batches()),
      spare_(spare),
      map_(map),
      config_(experts.config()),
      ids_(ids),
      intermediate_bytes_(round_up(experts.intermediates().bytes(), kCacheLine)),
      lane_bytes_(
          round_up(experts.intermediates().bytes_of(longest_slice(config_.intermediate_size, map.group_size)).count,
                   kCacheLine)) {
  slice_bytes_ = {TokenPool::pooled_bytes(experts.tokens(), batches_.largest().slots),
                  slice_bytes(config_.hidden_size, map.group_size, config_.dtype)};
  constexpr Pipeline kInTurn{.answered = true};
  if (!fit(kInTurn, 1)) {
    room_for_waves_ = 0;  // They then have one row each.
    if (!fit(kInTurn, 1)) call.workspace_room(schedule.workspace_bytes() + bytes_besides());
  }

  // Over a network, the next tokens travel while these are computed. That takes two buffers, and so twice the rounds.
  if (call.group().is_mapped() || map.groups == 1 || batches_.are_same() || ample_rounds() < 2 * schedule.rounds())
    return;
  if (!fit({.lag = 1, .answered = true}, std::min(ample_rounds(), kRoundsToOverlap))) fit(kInTurn, 1);
}

/// Every round reads every expert again. Unless those are so small that they stay in L1, that is worth counting for.
bool Rounds::fit(Pipeline pipeline, int64_t fewest) {
  const auto besides = [&] { return bytes_besides(); };
  if (!schedule_.fit_any_routing(pipeline, fewest, besides)) return false;
  if (config_.hidden_size * config_.intermediate_size > 2 * kKiB)
    schedule_.fit_this_routing(call_, fewest, besides, [&] { return count(); });
  return true;
}

Demand Rounds::count() const {
  Demand most;
  if (batches_.are_same() && map_.member > 0) return most;
  for (int64_t round = 0; round < batches_.rounds(); ++round) {
    Range tokens = batches_.tokens(call_.rank(), round);
    if (const Range home = batches_.home(map_.group, round); batches_.are_same())
      tokens = tokens.part(home.first, home.count);
    spare_.build(ids_, tokens, map_, map_.group, config_.weighting, {});
    most.returned = std::max(most.returned, spare_.first_row(map_.group));
    most.kept = std::max(most.kept, std::ssize(spare_.routes(map_.group)));
    for (int group = 0; group < map_.groups && !batches_.are_same(); ++group) {
      if (group == map_.group) continue;
      most.tokens = std::max(most.tokens, spare_.tokens_for(group));
      most.routes = std::max(most.routes, std::ssize(spare_.routes(group)));
    }
  }
  return most;
}

/// The most rounds in which the average expert still gets half a block of rows, so that memory is not the limit.
int64_t Rounds::ample_rounds() const {
  int64_t slots = 0;
  for (int group = 0; group < map_.groups; ++group)
    slots += batches_.of_group(group).tokens * std::min(batches_.of_group(group).slots, map_.size());
  return std::min(slots / map_.size() / (kBlockRows / 2), batches_.largest().tokens);
}

/// Enough for every thread to have several tasks, and little enough to stay in the last-level cache.
int64_t Rounds::wave_rows() const {
  const int64_t l3 = map_.group_size > 1 ? call_.job().seat().least_l3 : call_.job().pool().caches().l3;
  const int64_t row_bytes = intermediate_bytes_ + schedule_.terms().result_bytes;
  const int64_t rows = std::max(kBlockRows, std::clamp(l3 / 4, 4 * kMiB, 64 * kMiB) / row_bytes);
  if (map_.group_size == 1) return rows;
  const int64_t that_fit = room_for_waves_ / (kSlicedWaves.buffers() * map_.group_size * lane_bytes_);
  return std::max<int64_t>(1, std::min({rows, that_fit, schedule_.bounds().rows}));
}

/// Counted rounds take all there is, or another routing of the same size might have to grow it.
Address Rounds::workspace() const {
  const int64_t bytes = schedule_.workspace_bytes() + bytes_besides();
  if (bytes == 0) return {};
  return call_.workspace(schedule_.is_counted() ? call_.group().workspace_limit() : bytes);
}

SliceExchange Rounds::slice_exchange(Address workspace) const {
  return {call_, batches_, slice_bytes_, slice_pipeline(), workspace + schedule_.workspace_bytes()};
}

Lanes Rounds::intermediates(Address workspace, int64_t wave) const {
  const Address first = workspace + schedule_.workspace_bytes() + slices_bytes();
  return {Circle::group(call_, map_.group_size), Channel::kSent, first + kSlicedWaves.buffer_of(wave) * wave_bytes(),
          wave_rows(), lane_bytes_};
}

}  // namespace symfuse::detail
