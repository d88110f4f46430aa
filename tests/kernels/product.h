#pragma once

#include "kernels/cpu/gemm.h"
#include "support/values.h"

namespace symfuse::test {

/// a [rows, depth] times a stack of one matrix [1, columns, depth]. `read(sums, row)` gives a row of a block as `T`s.
template <class T, class Read>
std::vector<T> product(const detail::KernelTable& table, const Values& a, const Weight& weight,
                       bool quantize_activations, int threads, Read read) {
  using namespace detail;
  const Stack stack(weight, expect_own_shape("b", weight, true));
  const int64_t rows = a.size(0);
  const int64_t columns = stack.expected.outputs;
  ThreadPool pool(threads);
  PackedWeights packed;
  packed.reserve(table, {stack.kind, 1, columns, a.size(1), quantize_activations});
  packed.pack(pool, 0, stack.matrix(0));
  const std::array<const PackedWeights*, 1> stacks = {&packed};
  std::vector<const std::byte*> pointers(rows);
  for (int64_t row = 0; row < rows; ++row) pointers[row] = a.at(row * a.size(1));
  std::vector<T> result(rows * columns);
  const int64_t blocks = ceil_div(rows, kBlockRows);
  for_each_task(pool, blocks, columns, 1, [&](int64_t block, Range part, std::byte* scratch) {
    const Range range = even_part(rows, blocks, block);
    const BlockSums sums({std::span(pointers).subspan(range.first, range.count), a.type()}, stacks, 0, part, scratch);
    for (int64_t row = 0; row < range.count; ++row)
      std::memcpy(&result[(range.first + row) * columns + part.first], read(sums, row), sizeof(T) * part.count);
  });
  return result;
}

/// After the epilogue, for rows of floats.
inline std::vector<float> finished_product(const detail::KernelTable& table, const Values& a, const Weight& weight,
                                           bool quantize_activations) {
  return product<float>(table, a, weight, quantize_activations, 1,
                        [](const detail::BlockSums& sums, int64_t row) { return sums.finish(0, row, 1); });
}

}  // namespace symfuse::test
