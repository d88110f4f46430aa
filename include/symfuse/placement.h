#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "symfuse/export.h"
#include "symfuse/team.h"
#include "symfuse/tensor.h"

namespace symfuse {

/// Which PEs hold each expert. No placement changes a bit of the result.
class SYMFUSE_API Placement {
 public:
  /// Whole experts, in consecutive runs whose lengths differ by at most one, the longer ones first.
  Placement() = default;

  /// Expert `e` lives on PE `owners[e]`. A PE may hold none.
  static Placement from_owners(std::vector<int> owners);

  /// Every PE holds a slice of every expert: its `local_rows` of each matrix. For `MoeLayer` on CPUs.
  static Placement sliced();

  /// The team falls into groups of `group_size` consecutive PEs, each of which slices its own experts. `over_groups`,
  /// or the default placement, puts whole experts on the groups as if each were a PE.
  static Placement sliced(int group_size) { return sliced(group_size, Placement()); }
  static Placement sliced(int group_size, const Placement& over_groups);

  /// Where slices differ in length, the first PEs have the longer ones. Each turn passes those on to the next PEs. With
  /// the number of each layer as its turn, all PEs hold about as much of a model.
  Placement rotated(int turn) const;
  int turn() const { return turn_; }

  /// How many PEs of a team of `pes` share an expert. Throws unless that divides the team.
  int group_size(int pes) const;

  /// The PE of each of `num_experts` experts in a team of `pes`, or the first PE of its group. Throws if the placement
  /// does not fit those numbers.
  std::vector<int> owners(std::int64_t num_experts, int pes) const;

 private:
  std::optional<std::vector<int>> owners_;
  std::optional<int> group_size_ = 1;  ///< None for the whole team.
  int turn_ = 0;
};

/// The experts that this PE holds, whole or in part, in rising order: the order of the matrices in `MoeWeights`.
SYMFUSE_API std::vector<std::int64_t> local_experts(const Team& team, std::int64_t num_experts,
                                                    const Placement& placement = {});

/// The rows that this PE holds of a matrix with this many `rows`, one for each output: `intermediate_size` for gate and
/// up, and `hidden_size` for down. A `Linear` is `Placement::sliced()`. Slices begin at multiples of 64, and may be
/// empty.
SYMFUSE_API RowRange local_rows(const Team& team, std::int64_t rows, const Placement& placement);

}  // namespace symfuse
