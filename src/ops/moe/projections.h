#pragma once

#include <array>
#include <optional>
#include <vector>

#include "kernels/formats/format.h"
#include "symfuse/moe.h"

namespace symfuse::detail {

/// The gate, up or down matrices of some experts: every `step`-th output of a stack, from `first` on.
struct Projection {
  Stack stack;
  int64_t first = 0;
  int64_t step = 1;
};

/// The gate if there is one, then up, then down. Empty if a PE has no experts and gave no weights.
using Projections = std::vector<Projection>;

constexpr bool is_gated(Activation activation) { return activation != Activation::kReluSquared; }

/// Checks the weights of this many `experts`, or of a single one that has no axis for them.
Projections check_weights(const MoeConfig& config, const MoeWeights& weights, std::optional<int64_t> experts,
                          Device device);

/// What a PE's projections are, as plain bytes. A PE that holds no experts learns it from another.
struct ExpertKinds {
  struct Entry {
    MatrixKind kind;
    std::array<char, 16> format;
  };

  ExpertKinds() = default;
  explicit ExpertKinds(const Projections& projections);

  const Entry& up() const { return entries[count - 2]; }
  const Entry& down() const { return entries[count - 1]; }

  std::array<Entry, 3> entries{};
  int count = 0;
};

/// Checks that a matrix which a loader returns can join the first one's stack.
void check_like_first(const Stack& stack, const ExpertKinds::Entry& first);

ExpertKinds::Entry entry_of(const Stack& stack);

/// "int4 + fp16 scales for each 128 + bias".
std::string to_string(const ExpertKinds::Entry& entry);

/// Runs `step`, and has any exception from it name the expert.
void about_expert(int64_t expert, FunctionRef<void()> step);

}  // namespace symfuse::detail
