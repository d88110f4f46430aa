#pragma once

#include <span>

#include "kernels/cpu/packed_weights.h"

namespace symfuse::detail {

/// How dense int8 sums become floats. The first product of an expert is defined with 11 bits.
enum class Rounding { kFp32, kElevenBits };

/// One task's part of a product, still in the cache.
class BlockSums {
 public:
  static constexpr int kMaxMatrices = 2;

  /// Multiplies `rows[i]` by `columns` of matrix `index` of `stacks[i]`, for one or two stacks of one shape. The
  /// columns lie in one of their `parts`, and are at most `kBlockColumns` in all. The sums lie in `scratch`.
  BlockSums(std::span<const PackedRows> rows, std::span<const PackedWeights> stacks, int64_t index, Range columns,
            std::byte* scratch);

  /// The sums of one row with one of the matrices: fp32, or int32 for `Encoding::kInt8Row`.
  std::byte* raw(int64_t matrix, int64_t row) const { return scratch_ + row * stride_ + matrix * matrix_bytes_; }

  /// The epilogue: turns them into product * factor + bias, in place.
  float* finish(int64_t matrix, int64_t row, float factor, Rounding rounding) const;

 private:
  std::span<const PackedRows> rows_;
  std::span<const PackedWeights> stacks_;
  int64_t index_;
  Range columns_;
  std::byte* scratch_;
  int64_t matrix_bytes_;
  int64_t stride_;
};

}  // namespace symfuse::detail
