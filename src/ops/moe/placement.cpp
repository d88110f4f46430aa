#include "ops/moe/placement.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"

namespace symfuse {

Placement Placement::from_owners(std::vector<int> owners) {
  Placement placement;
  placement.owners_ = std::move(owners);
  return placement;
}

std::vector<int> Placement::owners(std::int64_t num_experts, int pes) const {
  using detail::require;
  require(num_experts >= 1 && num_experts <= detail::kMaxExperts, "num_experts is {}, expected 1 to {}", num_experts,
          detail::kMaxExperts);
  require(pes >= 1, "a team has at least one PE, not {}", pes);
  if (owners_) {
    require(std::ssize(*owners_) == num_experts, "the placement lists {} experts, expected {}", owners_->size(),
            num_experts);
    for (std::int64_t expert = 0; expert < num_experts; ++expert) {
      const int pe = (*owners_)[expert];
      require(pe >= 0 && pe < pes, "the placement puts expert {} on PE {}, in a team of {}", expert, pe, pes);
    }
    return *owners_;
  }
  std::vector<int> owners(num_experts);
  for (int pe = 0; pe < pes; ++pe) {
    const detail::Range run = detail::even_part(num_experts, pes, pe);
    std::fill_n(owners.begin() + run.first, run.count, pe);
  }
  return owners;
}

std::vector<std::int64_t> local_experts(const Team& team, std::int64_t num_experts, const Placement& placement) {
  return detail::ExpertMap(placement.owners(num_experts, team.size()), team.size(), team.pe()).mine;
}

detail::ExpertMap::ExpertMap(std::vector<int> owners, int pes, int rank) : pes(pes), owner(std::move(owners)) {
  std::vector<std::int32_t> held(pes);
  for (int64_t expert = 0; expert < size(); ++expert) {
    local_index.push_back(held[owner[expert]]++);
    if (owner[expert] == rank) mine.push_back(expert);
    fingerprint = (fingerprint * 1000003 + owner[expert] + 1) % 9000000000041;
  }
}

}  // namespace symfuse
