#pragma once

#include <cstdint>
#include <span>

namespace symfuse {

/// Integers wrap. `kMin` and `kMax` give NaN if any value is NaN.
enum class ReduceOp { kSum, kProduct, kMin, kMax };

// Counts are in elements, one for each PE. Without them, all parts have one size.

struct AllGatherOptions {
  std::span<const std::int64_t> counts{};  ///< What each PE contributes; the same on all PEs.
};

struct ReduceScatterOptions {
  ReduceOp op = ReduceOp::kSum;
  std::span<const std::int64_t> counts{};  ///< What each PE ends up with; the same on all PEs.
};

struct AllToAllOptions {
  std::span<const std::int64_t> send_counts{};     ///< What this PE sends to each.
  std::span<const std::int64_t> receive_counts{};  ///< What it expects from each.
};

struct ReduceOptions {
  ReduceOp op = ReduceOp::kSum;
};

struct BroadcastOptions {};

}  // namespace symfuse
