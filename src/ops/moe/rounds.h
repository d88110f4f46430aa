#pragma once

#include "ops/moe/experts.h"
#include "ops/moe/routing_plan.h"
#include "ops/moe/schedule.h"
#include "ops/slicing/slices.h"

namespace symfuse::detail {

/// Plans a call of the layer on CPUs: its rounds and waves, and the workspace of each of its exchanges.
///
///     [between groups: the schedule's] [in a group: tokens and outputs] [in a group: intermediates]
class Rounds {
 public:
  /// A wave's intermediates travel while the next wave's are computed.
  static constexpr Pipeline kSlicedWaves{.lag = 1};

  /// Collective. `schedule` has learned the batches, of which some have tokens. It throws, on all PEs, if one token
  /// does not fit.
  Rounds(Collective& call, Schedule& schedule, RoutingPlan& spare, const ExpertMap& map, const Experts& experts,
         const ConstTensorView& ids);

  /// The most rows in a wave.
  int64_t wave_rows() const;
  /// Of a whole row.
  int64_t intermediate_bytes() const { return intermediate_bytes_; }

  /// Collective. Takes the workspace.
  Address workspace() const;
  SliceExchange slice_exchange(Address workspace) const;
  /// For the call's wave with this number.
  Lanes intermediates(Address workspace, int64_t wave) const;

 private:
  bool fit(Pipeline pipeline, int64_t fewest);
  Demand count() const;
  int64_t ample_rounds() const;

  Pipeline slice_pipeline() const { return batches_.are_same() ? Pipeline{} : schedule_.pipeline(); }
  int64_t slices_bytes() const { return SliceExchange::bytes_for(batches_, slice_bytes_, slice_pipeline()); }
  int64_t wave_bytes() const { return map_.group_size > 1 ? wave_rows() * map_.group_size * lane_bytes_ : 0; }
  int64_t bytes_besides() const { return slices_bytes() + kSlicedWaves.buffers() * wave_bytes(); }

  Collective& call_;
  Schedule& schedule_;
  const Batches& batches_;
  RoutingPlan& spare_;
  const ExpertMap& map_;
  const MoeConfig& config_;
  const ConstTensorView& ids_;
  const int64_t intermediate_bytes_;
  const int64_t lane_bytes_;
  SliceExchange::RowBytes slice_bytes_{};
  int64_t room_for_waves_ = call_.group().workspace_limit() / 4;
};

}  // namespace symfuse::detail
