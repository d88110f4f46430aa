#pragma once

#include <cstddef>
#include <span>

#include "base/arithmetic.h"
#include "kernels/cpu/packed_weights.h"

namespace symfuse::detail {

/// The largest block of a product that one task computes. The rows divide into tiles of 4, 5 or 6.
inline constexpr int64_t kBlockRows = 180;
inline constexpr int64_t kBlockColumns = 1024;

/// A finished block, still in the cache: fp32, or int32 for int8 weights.
struct Sums {
  std::byte* data;
  int64_t stride;

  std::byte* row(int64_t index) const { return data + index * stride; }
  float* floats(int64_t index) const { return reinterpret_cast<float*>(row(index)); }
};

using GemmTask = FunctionRef<void(int64_t block, Range columns, std::byte* scratch)>;

/// Shares out `blocks` blocks of rows times `columns` columns, in that order. Every task packs its rows again, so tasks
/// are as wide as they may be; only the last ones narrow, for the threads to finish together.
void for_each_task(ThreadPool& pool, int64_t blocks, int64_t columns, GemmTask task);

/// Multiplies `rows`, each of `b.depth` elements of B's type, by whole panels of `b`. The result lies in `scratch`,
/// which is a thread pool's, for the caller to finish and store.
Sums multiply_block(std::span<const std::byte* const> rows, const PackedPanels& b, Range columns, std::byte* scratch);

}  // namespace symfuse::detail
