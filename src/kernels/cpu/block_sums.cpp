#include "kernels/cpu/block_sums.h"

#include <algorithm>
#include <array>
#include <utility>

namespace symfuse::detail {

BlockSums::BlockSums(std::span<const PackedRows> rows, std::span<const PackedWeights> stacks, int64_t index,
                     Range columns, std::byte* scratch)
    : rows_(rows),
      stacks_(stacks),
      index_(index),
      columns_(columns),
      scratch_(scratch),
      matrix_bytes_(4 * round_up(columns.count, kColumnStep)),
      // An odd number of cache lines between the rows spreads them over the cache's sets.
      stride_(std::ssize(stacks) * matrix_bytes_ + kCacheLine) {
  std::byte* const room = raw(0, rows[0].count);
  if (stacks[0].plan().inputs == 0) {
    std::fill(scratch, room, std::byte{0});
    return;
  }
  std::array<PanelRun, kMaxMatrices> runs;
  for (int64_t i = 0; i < std::ssize(stacks); ++i) {
    runs[i] = {stacks[i].panel(index, columns.first),
               reinterpret_cast<std::byte*>(stacks[i].start(index, columns.first)), raw(i, 0)};
  }
  // Matrices that share their rows take each pass over them together.
  const std::size_t together = rows.front().data == rows.back().data ? stacks.size() : 1;
  for (std::size_t i = 0; i < stacks.size(); i += together) {
    const Task task{rows[i], std::span(runs).subspan(i, together), stacks[i].panels_in(columns), stride_, room};
    std::visit([&](const auto& panels) { panels.multiply(task); }, stacks[i].panels());
  }
}

float* BlockSums::finish(int64_t matrix, int64_t row, float factor, Rounding rounding) const {
  const PackedWeights& stack = stacks_[matrix];
  const KernelTable& table = stack.table();
  const float* scales = stack.scales(index_, columns_.first);
  const float* const bias = stack.bias(index_, columns_.first);
  if (stack.encoding() == Encoding::kInt8Row) {
    const Dequantize dequantize = rounding == Rounding::kElevenBits ? table.dequantize_round11 : table.dequantize;
    dequantize(raw(matrix, row), std::exchange(scales, nullptr), rows_[matrix].scales[row], columns_.count);
  }
  auto* const values = reinterpret_cast<float*>(raw(matrix, row));
  factor *= stack.factor(index_);
  if (scales != nullptr || factor != 1 || bias != nullptr)
    table.scale_and_shift(values, scales, factor, bias, columns_.count);
  return values;
}

}  // namespace symfuse::detail
