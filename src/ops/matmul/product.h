#pragma once

#include <vector>

#include "kernels/cpu/gemm.h"
#include "ops/matmul/operands.h"

namespace symfuse::detail {

struct CpuOperand : PackedOperand {
  int64_t bytes() const override { return weights.bytes(); }

  /// Packs what has been described, into the memory of the last time if that is large enough.
  void pack(Job& job, const Matrix& matrix, const MatrixKind& kind, bool quantize_activations);

  PackedWeights weights;
};

/// Whether the other PEs need what is being computed. If so, one that is gone meanwhile has been lost.
enum class Peers { kWaiting, kMayFinish };

/// The local half of a fused matmul: rows of A times this PE's B.
class Product {
 public:
  /// Receives fp32 `values` for `columns` of row `index` of the list. It may overwrite them.
  using Finish = FunctionRef<void(int64_t index, Range columns, float* values)>;

  Product(Collective& call, const Operands& operands);

  /// Inside `open`. Checks all but the shape of `out`, and packs B if it is not packed yet.
  const PackedOperand& prepare();

  int64_t depth() const { return b_->depth; }
  int64_t columns() const { return b_->columns; }
  int64_t row_bytes() const { return depth() * size_of(operands_.a.dtype()); }
  float scale_of_row(int64_t row) const;

  /// The most rows of A that `add_rows` takes between two calls of `multiply`.
  static int64_t most_rows(int64_t row_bytes);

  /// Lists rows of this PE's A, copying them if they are not contiguous.
  void add_rows(Range rows);
  void add_row(const std::byte* data, float scale);

  /// Multiplies the listed rows by `columns` of B, which start at a multiple of `kColumnStep`, and empties the list.
  void multiply(Range columns, Peers peers, Finish finish);

  /// Writes the sum of fp32 `terms` to `columns` of a row of `out`. Returns it, contiguous, in `out` or in `spare`.
  const std::byte* store(int64_t row, Range columns, std::span<const std::byte* const> terms, std::byte* spare) const;

 private:
  struct Buffers {
    CpuOperand b;
    std::vector<const std::byte*> rows;
    std::vector<float> scales;
    Pages copied_rows;
  };

  Collective& call_;
  const Operands& operands_;
  Buffers& buffers_;
  const CpuOperand* b_ = nullptr;
};

// The `MatmulBackend` of CPUs.
std::shared_ptr<PackedOperand> pack_on_cpu(Job& job, const Weight& weight, const PackOptions& options);
void matmul_reduce(Collective& call, const Operands& operands, bool to_all);
void gather_matmul(Collective& call, const Operands& operands, const TensorView& gathered);

}  // namespace symfuse::detail
