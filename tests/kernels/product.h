#pragma once

#include "kernels/cpu/gemm.h"
#include "support/values.h"

namespace symfuse::test {

/// A stack of one matrix [1, columns, depth], packed, and the rows of `a`.
struct KernelOperands {
  KernelOperands(const detail::KernelTable& table, const Values& a, const Weight& weight, bool quantize_activations,
                 int threads)
      : pool(threads), rows(a.size(0)) {
    detail::Expected expected = detail::expect_own_shape("b", weight, true);
    expected.arithmetic = Arithmetic::kNarrow;
    const detail::Stack stack(weight, expected);
    columns = stack.expected.outputs;
    b.reserve(table, pool, {stack.kind, 1, columns, a.size(1), quantize_activations});
    b.pack(pool, 0, stack);
    for (int64_t row = 0; row < a.size(0); ++row) rows[row] = a.at(row * a.size(1));
  }

  detail::ThreadPool pool;
  detail::PackedWeights b;
  std::vector<const std::byte*> rows;
  int64_t columns = 0;
};

/// The 32 bits of each sum, before the epilogue.
inline std::vector<std::int32_t> raw_product(const detail::KernelTable& table, const Values& a, const Weight& weight,
                                             int threads) {
  using namespace detail;
  KernelOperands in(table, a, weight, false, threads);
  std::vector<std::int32_t> result(a.size(0) * in.columns);
  for (int64_t first = 0; first < a.size(0); first += kBlockRows) {
    const Range rows = Range{0, a.size(0)}.part(first, kBlockRows);
    const Pages memory(in.b.packed_bytes(rows.count, a.type()), "a");
    const PackedRows packed = in.b.packed_rows(memory.data(), rows.count, a.type());
    in.pool.parallel_for(rows.count, [&](int64_t row, std::byte* scratch) {
      in.b.pack_row(packed, row, {in.rows[first + row], a.type(), 1}, in.b.order(0), scratch);
    });
    in.pool.parallel_for(ceil_div(in.columns, kBlockColumns), [&](int64_t task, std::byte* scratch) {
      const Range part = Range{0, in.columns}.part(task * kBlockColumns, kBlockColumns);
      const BlockSums sums({&packed, 1}, {&in.b, 1}, 0, part, scratch);
      for (int64_t row = 0; row < rows.count; ++row)
        std::memcpy(&result[(first + row) * in.columns + part.first], sums.raw(0, row), 4 * part.count);
    });
  }
  return result;
}

/// After the epilogue, for rows of floats.
inline std::vector<float> finished_product(const detail::KernelTable& table, const Values& a, const Weight& weight,
                                           bool quantize_activations) {
  using namespace detail;
  KernelOperands in(table, a, weight, quantize_activations, 1);
  std::vector<float> result(a.size(0) * in.columns);
  const int64_t blocks = ceil_div(a.size(0), kBlockRows);
  const auto block = [&](int64_t index) { return Block{even_part(a.size(0), blocks, index), {&in.b, 1}}; };
  const auto finish = [&](const RowPiece& piece) {
    std::copy_n(piece.values[0], piece.columns.count, &result[piece.row * in.columns + piece.columns.first]);
  };
  Multiplier(in.pool).run({"product", {in.rows, a.type()}, blocks, block, [] {}, finish}, {});
  return result;
}

}  // namespace symfuse::test
