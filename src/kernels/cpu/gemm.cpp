#include "kernels/cpu/gemm.h"

#include <algorithm>
#include <atomic>
#include <utility>

namespace symfuse::detail {

void for_each_task(ThreadPool& pool, int64_t blocks, int64_t columns, int64_t matrices, GemmTask task) {
  const int64_t narrowest = 2 * kColumnStep / matrices;
  const int64_t padded = round_up(columns, kColumnStep);
  const int64_t total = blocks * padded;
  if (total == 0) return;
  const int64_t usual = round_up(ceil_div(columns, ceil_div(columns, kBlockColumns / matrices)), narrowest);
  const int64_t threads = std::min<int64_t>(pool.threads(), ceil_div(total, narrowest));
  std::atomic<int64_t> cursor = 0;
  pool.parallel_for(threads, [&](int64_t /*thread*/, std::byte* scratch) {
    for (int64_t next = cursor.load(); next < total;) {
      const int64_t fair = threads == 1 ? usual : round_up(ceil_div(total - next, 2 * threads), narrowest);
      const int64_t width = std::min({usual, fair, padded - next % padded});
      if (!cursor.compare_exchange_weak(next, next + width)) continue;
      task(next / padded, Range{0, columns}.part(next % padded, width), scratch);
      next = cursor.load();
    }
  });
}

BlockSums::BlockSums(Rows rows, std::span<const PackedWeights* const> stacks, int64_t index, Range columns,
                     std::byte* scratch)
    : stacks_(stacks),
      index_(index),
      columns_(columns),
      scratch_(scratch),
      matrix_bytes_(4 * round_up(columns.count, kColumnStep)),
      // An odd number of cache lines between the rows spreads them over the cache's sets.
      stride_(std::ssize(stacks) * matrix_bytes_ + kCacheLine) {
  std::byte* const room = raw(0, std::ssize(rows.data));
  if (stacks[0]->plan().inputs == 0) {
    std::fill(scratch, room, std::byte{0});
    return;
  }
  std::array<PanelRun, kMaxMatrices> runs;
  for (int64_t i = 0; i < std::ssize(stacks); ++i) {
    runs[i] = {stacks[i]->panel(index, columns.first),
               reinterpret_cast<std::byte*>(stacks[i]->start(index, columns.first)), raw(i, 0)};
  }
  const auto multiply = [&](const PackedWeights& stack, std::span<const PanelRun> some) {
    const Task task{rows, some, stack.panels_in(columns), stride_, stack.order(index), room};
    std::visit([&](const auto& panels) { panels.multiply(task); }, stack.panels());
  };
  const PackedWeights& first = *stacks.front();
  const PackedWeights& last = *stacks.back();
  if (first.panels() == last.panels() && first.order(index) == last.order(index)) {
    multiply(first, std::span(runs).first(stacks.size()));
  } else {
    for (std::size_t i = 0; i < stacks.size(); ++i) multiply(*stacks[i], {&runs[i], 1});
  }
}

float* BlockSums::finish(int64_t matrix, int64_t row, float row_scale, float factor, Rounding rounding) const {
  const PackedWeights& stack = *stacks_[matrix];
  const KernelTable& table = stack.table();
  const float* scales = stack.scales(index_, columns_.first);
  const float* const bias = stack.bias(index_, columns_.first);
  if (stack.encoding() == Encoding::kInt8Row) {
    const Dequantize dequantize = rounding == Rounding::kElevenBits ? table.dequantize_round11 : table.dequantize;
    dequantize(raw(matrix, row), std::exchange(scales, nullptr), row_scale, columns_.count);
  }
  auto* const values = reinterpret_cast<float*>(raw(matrix, row));
  if (scales != nullptr || factor != 1 || bias != nullptr)
    table.scale_and_shift(values, scales, factor, bias, columns_.count);
  return values;
}

}  // namespace symfuse::detail
