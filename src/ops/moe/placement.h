#pragma once

#include <cstdint>
#include <vector>

#include "base/arithmetic.h"
#include "symfuse/moe.h"

namespace symfuse::detail {

inline constexpr int64_t kMaxExperts = int64_t{1} << 20;

/// A placement, as one PE uses it.
struct ExpertMap {
  ExpertMap() = default;
  ExpertMap(std::vector<int> owners, int pes, int rank);

  int64_t size() const { return std::ssize(owner); }

  int pes = 0;
  std::vector<int> owner;                 ///< By expert id.
  std::vector<std::int32_t> local_index;  ///< By expert id: its place among its owner's experts.
  std::vector<int64_t> mine;              ///< This PE's expert ids.
  int64_t fingerprint = 0;                ///< Of `owner`, for PEs to compare.
};

}  // namespace symfuse::detail
