#pragma once

#include <array>
#include <span>

#include "kernels/cpu/packed_weights.h"

namespace symfuse::detail {

using GemmTask = FunctionRef<void(int64_t block, Range columns, std::byte* scratch)>;

/// Shares out `blocks` blocks of rows times `columns` columns, in that order, for tasks that multiply them by this many
/// `matrices`. Every task packs its rows again, so tasks are as wide as they may be; only the last ones narrow, for the
/// threads to finish together.
void for_each_task(ThreadPool& pool, int64_t blocks, int64_t columns, int64_t matrices, GemmTask task);

/// How dense int8 sums become floats. The first product of an expert is defined with 11 bits.
enum class Rounding { kFp32, kElevenBits };

/// A finished block of a product, still in the cache.
class BlockSums {
 public:
  static constexpr int kMaxMatrices = 2;

  /// Multiplies at most `kBlockRows` by `columns` of matrix `index` of each of `stacks`, which have one shape. The
  /// columns are a task's, and the sums lie in its `scratch`.
  BlockSums(Rows rows, std::span<const PackedWeights* const> stacks, int64_t index, Range columns, std::byte* scratch);

  /// The sums of one row with one of the matrices: fp32, or int32 for `Encoding::kInt8Row`.
  std::byte* raw(int64_t matrix, int64_t row) const { return scratch_ + row * stride_ + matrix * matrix_bytes_; }

  /// The epilogue: turns them into product * factor + bias, in place. `row_scale` is what `RowEncoder` gave the row.
  float* finish(int64_t matrix, int64_t row, float row_scale, float factor = 1,
                Rounding rounding = Rounding::kFp32) const;

 private:
  std::span<const PackedWeights* const> stacks_;
  int64_t index_;
  Range columns_;
  std::byte* scratch_;
  int64_t matrix_bytes_;
  int64_t stride_;
};

}  // namespace symfuse::detail
