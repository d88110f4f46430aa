#include "ops/moe/placement.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"

namespace symfuse {

using detail::require;

Placement Placement::from_owners(std::vector<int> owners) {
  Placement placement;
  placement.owners_ = std::move(owners);
  return placement;
}

Placement Placement::sliced() {
  Placement placement;
  placement.group_size_.reset();
  return placement;
}

Placement Placement::sliced(int group_size, const Placement& over_groups) {
  require(group_size >= 1, "the placement has groups of {} PEs, expected 1 or more", group_size);
  require(over_groups.group_size_ == 1, "over_groups is sliced itself, expected a placement of whole experts");
  Placement placement = over_groups;
  placement.group_size_ = group_size;
  return placement;
}

Placement Placement::rotated(int turn) const {
  require(turn >= 0, "the placement's turn is {}, expected 0 or more", turn);
  Placement placement = *this;
  placement.turn_ = turn;
  return placement;
}

int Placement::group_size(int pes) const {
  require(pes >= 1, "a team has at least one PE, not {}", pes);
  const int size = group_size_.value_or(pes);
  require(pes % size == 0, "the placement has groups of {} PEs, which do not divide a team of {}", size, pes);
  return size;
}

std::vector<int> Placement::owners(std::int64_t num_experts, int pes) const {
  require(num_experts >= 1 && num_experts <= kMaxExperts, "num_experts is {}, expected 1 to {}", num_experts,
          kMaxExperts);
  const int size = group_size(pes);
  const int groups = pes / size;
  std::vector<int> owners(num_experts);
  if (!owners_) {
    for (int group = 0; group < groups; ++group) {
      const detail::Range run = detail::even_part(num_experts, groups, group);
      std::fill_n(owners.begin() + run.first, run.count, group * size);
    }
    return owners;
  }
  require(std::ssize(*owners_) == num_experts, "the placement lists {} experts, expected {}", owners_->size(),
          num_experts);
  for (std::int64_t expert = 0; expert < num_experts; ++expert) {
    const int group = (*owners_)[expert];
    require(0 <= group && group < groups, "the placement puts expert {} on {} {}, in a team of {}{}", expert,
            size == 1 ? "PE" : "group", group, groups, size == 1 ? "" : " groups");
    owners[expert] = group * size;
  }
  return owners;
}

std::vector<std::int64_t> local_experts(const Team& team, std::int64_t num_experts, const Placement& placement) {
  return detail::ExpertMap(placement, num_experts, team.size(), team.pe()).mine;
}

RowRange local_rows(const Team& team, std::int64_t rows, const Placement& placement) {
  require(rows >= 0 && rows <= std::int64_t{1} << 62, "a matrix cannot have {} rows", rows);
  const int size = placement.group_size(team.size());
  const detail::Range slice = detail::slice_of(rows, size, team.pe() % size, placement.turn());
  return {slice.first, slice.count};
}

detail::ExpertMap::ExpertMap(const Placement& placement, int64_t num_experts, int pes, int rank)
    : group_size(placement.group_size(pes)),
      group(rank / group_size),
      member(rank % group_size),
      turn(placement.turn() % group_size),
      owner(placement.owners(num_experts, pes)),
      fingerprint(turn) {
  groups = pes / group_size;
  held.resize(groups);
  for (int64_t expert = 0; expert < size(); ++expert) {
    owner[expert] /= group_size;
    local_index.push_back(static_cast<std::int32_t>(held[owner[expert]]++));
    if (owner[expert] == group) mine.push_back(expert);
    fingerprint = (fingerprint * 1000003 + owner[expert] + 1) % 9000000000041;
  }
}

}  // namespace symfuse
