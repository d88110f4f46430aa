#include "ops/matmul/product.h"

#include <algorithm>

#include "base/errors.h"
#include "base/tensors.h"
#include "kernels/cpu/isa.h"

namespace symfuse::detail {

void CpuOperand::pack(Job& job, const Matrix& matrix, const MatrixKind& kind, bool quantize_activations) {
  const Traced traced({job.trace()}, Activity::kCompute, "pack");
  weights.reserve(job.kernels(), job.pool(), {kind, 1, columns, depth, quantize_activations});
  weights.pack(job.pool(), 0, matrix);
}

std::shared_ptr<PackedOperand> pack_on_cpu(Job& job, const Weight& weight, const PackOptions& options) {
  auto operand = std::make_shared<CpuOperand>();
  const Stack stack = operand->describe(weight, options.quantize);
  operand->pack(job, stack.matrix(0), stack.kind, options.quantize_activations);
  return operand;
}

Product::Product(Collective& call, const Operands& operands)
    : call_(call), operands_(operands), buffers_(call.state<Buffers>()) {}

const PackedOperand& Product::prepare() {
  b_ = &static_cast<const CpuOperand&>(check_operands(operands_, buffers_.b));  // It is where A is.
  if (const ConstTensorView* const b = operands_.b) {
    const bool scaled = operands_.b_scales.rank() > 0;
    const Matrix matrix{nullptr, depth(), grid_of(b->transposed()), scaled ? grid_of(operands_.b_scales) : Grid{}};
    buffers_.b.pack(call_.job(), matrix, {Dense{b->dtype()}, scaled}, false);
  }
  const KernelTable& table = b_->weights.table();
  require(&table == &call_.job().kernels(), "b was packed for {}, and this job runs {}", table.isa,
          call_.job().kernels().isa);
  buffers_.rows.clear();
  buffers_.scales.clear();
  return *b_;
}

float Product::scale_of_row(int64_t row) const {
  return operands_.a_scales.rank() > 0 ? load_float(row_of(operands_.a_scales, row), DType::kFloat32, 0) : 1;
}

int64_t Product::most_rows(int64_t row_bytes) {
  return std::max<int64_t>(kMaxPes, 64 * kMiB / (row_bytes + kCacheLine));
}

void Product::add_rows(Range rows) {
  const ConstTensorView& a = operands_.a;
  if (a.stride(1) == 1 || depth() <= 1) {
    for (int64_t row = rows.first; row < rows.end(); ++row)
      add_row(depth() > 0 ? row_of(a, row) : nullptr, scale_of_row(row));
    return;
  }
  const int64_t stride = round_up(row_bytes(), 2 * kCacheLine) + kCacheLine;
  buffers_.copied_rows.reserve(std::min(a.size(0), most_rows(row_bytes())) * stride, "a transposed copy of a");
  std::byte* const first = buffers_.copied_rows.data() + std::ssize(buffers_.rows) * stride;
  call_.job().pool().parallel_ranges(rows.count, 64, [&](Range part, std::byte* /*scratch*/) {
    const TensorView dest(first + part.first * stride, a.dtype(), {part.count, depth()},
                          {stride / size_of(a.dtype()), 1});
    copy_matrix(dest, rows_of(a, {rows.first + part.first, part.count}));
  });
  for (int64_t i = 0; i < rows.count; ++i) add_row(first + i * stride, scale_of_row(rows.first + i));
}

void Product::add_row(const std::byte* data, float scale) {
  buffers_.rows.push_back(data);
  buffers_.scales.push_back(scale);
}

void Product::multiply(Range columns, Peers peers, Finish finish) {
  const auto count = std::ssize(buffers_.rows);
  const int64_t blocks = ceil_div(count, kBlockRows);
  const auto block = [&](int64_t index) {
    return Block{even_part(count, blocks, index), {&b_->weights, 1}, 0, columns};
  };
  const auto poll = [&] { call_.check_peers([&](int /*rank*/) { return peers == Peers::kWaiting; }); };
  const auto take = [&](const RowPiece& piece) { finish(piece.row, piece.columns, piece.values[0]); };
  const Rows rows{buffers_.rows, operands_.a.dtype(), buffers_.scales};
  call_.job().multiplier().run({"gemm", rows, blocks, block, poll, take}, call_.tracer());
  buffers_.rows.clear();
  buffers_.scales.clear();
}

const std::byte* Product::store(int64_t row, Range columns, std::span<const std::byte* const> terms,
                                std::byte* spare) const {
  const TensorView& out = operands_.out;
  std::byte* const place = row_of(out, row) + columns.first * out.stride(1) * size_of(out.dtype());
  std::byte* const values = out.stride(1) == 1 ? place : spare;
  kernels_for(call_.job().kernels(), out.dtype()).sum_floats(values, terms.data(), std::ssize(terms), columns.count);
  if (values == spare)
    copy_matrix({place, out.dtype(), {1, columns.count}, out.strides()}, {spare, out.dtype(), {1, columns.count}});
  return values;
}

}  // namespace symfuse::detail
