#pragma once

#include "ops/matmul/operands.h"
#include "runtime/gpu/team_gpu.h"

namespace symfuse::detail {

struct GpuOperand : PackedOperand {
  int64_t bytes() const override { return memory.size(); }

  // The two lie in `memory`, or are the caller's own.
  task::Input matrix;
  task::Input scales;
  GpuBuffer memory;
};

/// Rows of A on a GPU.
struct GpuRows {
  task::Input values;
  int64_t count;
  /// How much of each may be read: the depth, or `GpuProduct::depth` if zeros follow.
  int64_t depth;
  task::Input scales;

  GpuRows part(Range rows) const;
};

/// `matrix` from this element on.
template <class Byte>
task::BasicMatrix<Byte> from(task::BasicMatrix<Byte> matrix, int64_t row, int64_t column) {
  if (matrix.data != nullptr)
    matrix.data += (row * matrix.row_stride + column * matrix.column_stride) * size_of(matrix.type);
  return matrix;
}

constexpr task::Input readable(const task::Output& matrix) {
  return {matrix.data, matrix.type, matrix.row_stride, matrix.column_stride};
}

/// The local half of a fused matmul on a GPU. cuBLASLt works on the caller's memory where its layout and alignment suit
/// the tensor cores, and on padded copies where they do not.
class GpuProduct {
 public:
  /// Column ranges start at multiples of this.
  static constexpr int64_t kColumnStep = task::kAlignment;
  /// With fewer rows than this the time goes into reading B, so all PEs' rows should share one pass over it.
  static constexpr int64_t kFewRows = 128;

  GpuProduct(Collective& call, const Operands& operands);

  /// Inside `open`.
  const PackedOperand& prepare(Signature& signature);
  /// Before the first `multiply`. Makes B ready if it is not packed.
  void start(GpuCall& gpu);

  /// Padded.
  int64_t depth() const;
  int64_t columns() const { return b_->columns; }
  GpuRows own_rows() const;

  /// Writes `rows` times `columns` of B, with their scales, to the start of `out`.
  void multiply(const task::Output& out, const GpuRows& rows, Range columns);

 private:
  struct Buffers {
    GpuOperand b;
    GpuBuffer a;
    GpuBuffer sums;
  };

  task::Input aligned(const GpuRows& rows);

  Collective& call_;
  const Operands& operands_;
  Buffers& buffers_;
  const GpuOperand* b_ = nullptr;
  GpuCall* gpu_ = nullptr;
};

// The `MatmulBackend` of GPUs. Packing copies B and its scales, and returns when that is done.
std::shared_ptr<PackedOperand> pack_on_gpu(Job& job, const Weight& weight, const PackOptions& options);
void matmul_reduce_on_gpu(Collective& call, const Operands& operands, bool to_all);
void gather_matmul_on_gpu(Collective& call, const Operands& operands, const TensorView& gathered);

}  // namespace symfuse::detail
