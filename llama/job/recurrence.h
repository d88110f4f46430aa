#pragma once

#include <vector>

#include <symfuse/team.h>

#include "job/plan.h"

namespace symfuse::llama {

/// Carries out the steps on recurrent states. Their addresses are this PE's own.
class Recurrence {
 public:
  explicit Recurrence(Team world) : world_(std::move(world)) {}

  void run(const PickStates& step);
  void run(const Recur& step);

  /// Collective. Each PE has its heads of `count` rows, which follow each other. PE 0 or all then have all heads.
  void join(const StateRows& rows, int64_t count, Holder to);

 private:
  /// This PE's bytes within a row.
  RowRange own_bytes(const StateRows& rows, Holder holder) const;

  const Team world_;
  std::vector<std::byte> spare_;
};

}  // namespace symfuse::llama
