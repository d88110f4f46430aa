#pragma once

#include <array>
#include <optional>
#include <vector>

#include "kernels/cpu/packed_weights.h"
#include "ops/moe/placement.h"
#include "symfuse/moe.h"

namespace symfuse::detail {

/// The gate if there is one, then up, then down. Empty if a PE has no experts and gave no weights. Each reads this
/// PE's rows of its matrices.
using Projections = std::vector<Stack>;

constexpr bool is_gated(Activation activation) { return activation != Activation::kReluSquared; }

/// Checks the weights of this many `experts`, or of a single one that has no axis for them.
Projections check_weights(const MoeConfig& config, const ExpertMap& map, const MoeWeights& weights,
                          std::optional<int64_t> experts, Device device);

/// What a PE's projections are, as plain bytes. A PE that holds no experts learns it from another.
struct ExpertKinds {
  ExpertKinds() = default;
  explicit ExpertKinds(const Projections& projections);

  const WeightKind& up() const { return entries[count - 2]; }
  const WeightKind& down() const { return entries[count - 1]; }

  std::array<WeightKind, 3> entries{};
  int count = 0;
};

/// Checks stacks that are packed already, which are added in the order of `Projections`.
class PackedProjections {
 public:
  PackedProjections(const MoeConfig& config, const ExpertMap& map, bool has_gate);

  void add(std::string_view name, PackedWeights stack, WeightKind kind, const PackedExperts::Projection& given);

  std::vector<PackedWeights> stacks;
  ExpertKinds kinds;

 private:
  const MoeConfig& config_;
  const ExpertMap& map_;
};

/// Checks that a matrix which a loader returns can join the first one's stack.
void check_like_first(const Stack& stack, const WeightKind& first);

/// Runs `step`, and has any exception from it name the expert.
void about_expert(int64_t expert, FunctionRef<void()> step);

}  // namespace symfuse::detail
