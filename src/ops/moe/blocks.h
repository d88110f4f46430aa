#pragma once

#include "kernels/cpu/compute.h"
#include "kernels/cpu/gemm.h"

namespace symfuse::detail {

/// Rows that meet one expert's weights together: at most `kBlockRows`.
struct Block {
  int64_t expert;  ///< Among this PE's.
  Range rows;
};

/// Every block's rows times its expert's matrix of each of `stacks`.
struct GroupedProduct {
  std::string_view name;  ///< For the trace.
  std::span<const Block> blocks;
  Rows rows;
  std::span<const PackedWeights* const> stacks;

  /// Calls `finish(sums, row in the block, row, columns)` for each row of each task. Tasks call `poll`, which may
  /// throw.
  template <class Finish>
  void run(const Compute& compute, FunctionRef<void()> poll, Finish finish) const {
    const auto task = [&](int64_t index, Range columns, std::byte* scratch) {
      poll();
      const Traced traced(compute.trace, Activity::kCompute, name);
      const auto [expert, range] = blocks[index];
      const BlockSums sums({rows.data.subspan(range.first, range.count), rows.type}, stacks, expert, columns, scratch);
      for (int64_t row = 0; row < range.count; ++row) finish(sums, row, range.first + row, columns);
    };
    for_each_task(compute.pool, std::ssize(blocks), stacks[0]->plan().outputs, std::ssize(stacks), task);
  }
};

/// Cuts the experts' rows into blocks, and those into waves of at most `wave_rows`, or of one block. The rows of expert
/// i begin at `first_row[i]`. It calls `run(rows)` for each wave, whose `blocks` count their rows from the wave's
/// first.
template <class Run>
void for_each_wave(std::span<const int64_t> first_row, int64_t wave_rows, std::vector<Block>& blocks, Run run) {
  blocks.clear();
  Range wave;
  for (int64_t expert = 0; expert + 1 < std::ssize(first_row); ++expert) {
    const int64_t rows = first_row[expert + 1] - first_row[expert];
    for (int64_t part = 0, parts = ceil_div(rows, kBlockRows); part < parts; ++part) {
      const int64_t height = even_part(rows, parts, part).count;
      if (wave.count > 0 && wave.count + height > wave_rows) {
        run(wave);
        blocks.clear();
        wave = {wave.end(), 0};
      }
      blocks.push_back({expert, {wave.count, height}});
      wave.count += height;
    }
  }
  if (wave.count > 0) run(wave);
}

/// Rows in private memory, as a product takes them.
struct HeldRows {
  Pages memory;
  std::vector<const std::byte*> rows;
};

}  // namespace symfuse::detail
