#pragma once

#include <cstddef>

#include "base/arithmetic.h"
#include "base/pages.h"
#include "base/thread_pool.h"
#include "kernels/cpu/kernel_table.h"
#include "symfuse/tensor.h"

namespace symfuse::detail {

/// The longest exact int8 product: one more term of -128 * -128 would overflow 32 bits.
inline constexpr int64_t kMaxInt8Depth = 131071;

/// One packed matrix, as the GEMM reads it.
struct PackedPanels {
  const GemmKernel* kernel;
  int64_t panel_columns;
  int64_t element_size;  ///< Of B, and of the rows of A.
  int64_t depth;
  int64_t panel_bytes;
  const std::byte* panels;
  const std::byte* start;  ///< What each column's sum starts from.
  const float* scales;     ///< int8: each column's.
};

struct PackMode {
  /// Quantize float weights to int8, per column.
  bool quantize = false;
  /// The columns are gates and then as many ups. Each panel gets half of each, so that a tile holds whole pairs.
  bool gated = false;
};

/// A stack of matrices in the layout of one instruction set's micro-kernels.
class PackedWeights {
 public:
  /// `source` is [matrices, columns, depth] with any strides; if it is int8, `scales` is fp32 [matrices, columns].
  /// It keeps the memory of what it held before, if that is large enough.
  void pack(const KernelTable& table, ThreadPool& pool, const ConstTensorView& source, const ConstTensorView& scales,
            PackMode options);

  PackedPanels matrix(int64_t index) const;

  /// Padded to whole panels.
  int64_t columns() const { return panels_ * first_.panel_columns; }
  int64_t bytes() const { return memory_.size(); }

 private:
  PackedPanels first_{};
  int64_t panels_ = 0;
  Pages memory_;
};

}  // namespace symfuse::detail
