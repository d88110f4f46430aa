#pragma once

#include <vector>

#include "ops/moe/placement.h"
#include "runtime/collective.h"
#include "symfuse/moe.h"

namespace symfuse::detail {

/// Applies a capacity before anything is sent.
class Quota {
 public:
  /// Returns `ids` with -1 in the slots that are turned away. It is collective if there is a capacity, unless all PEs
  /// have the same tokens. The result is valid until the next call.
  ConstTensorView apply(Collective& call, const ConstTensorView& ids, const ExpertMap& experts,
                        const MoeOptions& options);

  /// Of this PE's slots.
  int64_t refused() const { return refused_; }

 private:
  void share_out(Collective& call, const ExpertMap& experts, const MoeOptions& options);

  std::vector<int64_t> left_;    ///< By expert: how many of this PE's slots want it, and then how many it still serves.
  std::vector<int64_t> wanted_;  ///< [source][expert]
  std::vector<int64_t> room_;    ///< By group.
  std::vector<std::int32_t> served_;
  int64_t refused_ = 0;
};

}  // namespace symfuse::detail
