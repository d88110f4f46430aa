#pragma once

#include <cstdint>
#include <vector>

#include "ops/slicing/lanes.h"
#include "symfuse/limits.h"
#include "symfuse/placement.h"

namespace symfuse::detail {

/// A placement, as one PE uses it. Experts belong to groups of PEs, which with whole experts are single PEs.
struct ExpertMap {
  ExpertMap() = default;
  ExpertMap(const Placement& placement, int64_t num_experts, int pes, int rank);

  int64_t size() const { return std::ssize(owner); }
  /// The part of a matrix that a member of a group has, and this PE's.
  Range slice(int64_t outputs, int of_member) const { return slice_of(outputs, group_size, of_member, turn); }
  Range slice(int64_t outputs) const { return slice(outputs, member); }

  int groups = 0;
  int group_size = 1;
  int group = 0;   ///< This PE's.
  int member = 0;  ///< Its place in that.
  int turn = 0;

  std::vector<int> owner;                 ///< By expert id: its group.
  std::vector<std::int32_t> local_index;  ///< By expert id: its place among its owner's experts.
  std::vector<int64_t> held;              ///< By group: how many experts it has.
  std::vector<int64_t> mine;              ///< This PE's expert ids.
  int64_t fingerprint = 0;                ///< Of `owner` and `turn`, for PEs to compare.
};

}  // namespace symfuse::detail
