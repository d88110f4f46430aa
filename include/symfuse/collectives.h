#pragma once

#include <cstdint>
#include <span>

#include "symfuse/device.h"

namespace symfuse {

/// Integers wrap. `kMin` and `kMax` give NaN if any value is NaN.
enum class ReduceOp { kSum, kProduct, kMin, kMax };

// Counts are in elements, one for each PE. Without them, all parts have one size.
//
// The collectives see only elements, whatever the shapes of their views. A caller for whom an array is rows gives its
// axes after the first as `row_shape`, and PEs that differ in that get `kMismatch`.

struct AllGatherOptions {
  std::span<const std::int64_t> counts{};  ///< What each PE contributes; the same on all PEs.
  Stream stream{};
  std::span<const std::int64_t> row_shape{};
};

struct ReduceScatterOptions {
  ReduceOp op = ReduceOp::kSum;
  std::span<const std::int64_t> counts{};  ///< What each PE ends up with; the same on all PEs.
  Stream stream{};
  std::span<const std::int64_t> row_shape{};
};

struct AllToAllOptions {
  std::span<const std::int64_t> send_counts{};     ///< What this PE sends to each.
  std::span<const std::int64_t> receive_counts{};  ///< What it expects from each.
  Stream stream{};
  std::span<const std::int64_t> row_shape{};
};

struct ReduceOptions {
  ReduceOp op = ReduceOp::kSum;
  Stream stream{};
  std::span<const std::int64_t> row_shape{};
};

struct BroadcastOptions {
  Stream stream{};
  std::span<const std::int64_t> row_shape{};
};

}  // namespace symfuse
