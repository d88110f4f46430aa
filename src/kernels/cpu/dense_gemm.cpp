// A task's product with dense panels.

#include <algorithm>

#include "kernels/cpu/panels.h"

namespace symfuse::detail {
namespace {

/// An odd number of cache lines between the packed rows spreads them over the cache's sets.
constexpr int64_t packed_stride(int64_t depth) {
  return round_up(kPackedBytesPerDepth * depth, 2 * kCacheLine) + kPackedRowSlack;
}

/// One pass over a run of panels.
struct Pass {
  const GemmKernel& kernel;
  int64_t panel_columns;
  int64_t panels;
  int64_t lines;  ///< Of the cache, in one panel.

  const TileKernel& tile(int64_t rows) const { return kernel.tile[std::min<int64_t>(rows, GemmKernel::kMaxRows) - 1]; }

  void next_panels(TileArgs& args, int64_t count) const {
    args.b += count * args.panel_stride;
    args.start += count * panel_columns * 4;
    args.sums += count * panel_columns * 4;
  }

  /// The sums of a block outgrow L2, so a tile fetches those that it will need for the next panel.
  void prefetch_sums(const TileArgs& args) const {
    for (int64_t row = 0; row < args.rows; ++row) {
      for (int64_t byte = 0; byte < 4 * panel_columns; byte += kCacheLine) {
        __builtin_prefetch(args.sums + row * args.sums_stride + 4 * panel_columns + byte, 1, 2);
      }
    }
  }

  /// For a single tile. It is bound by memory, and reads several panels at once if it has the registers.
  void stream(TileArgs args) const {
    constexpr int64_t kAhead = 512;
    args.prefetch_step = kCacheLine;
    for (int64_t left = panels; left > 0;) {
      const TileKernel& wide = kernel.wide[args.rows - 1];
      const TileKernel& chosen = left >= wide.panels ? wide : tile(args.rows);
      args.prefetch = as_number(args.b) + kAhead;
      // The kernel's own prefetches leave out the start of the panels that come next.
      for (int64_t next = chosen.panels; next < int64_t{2} * chosen.panels; ++next)
        prefetch(as_number(args.b) + next * args.panel_stride, kAhead);
      chosen.run(args);
      next_panels(args, chosen.panels);
      left -= chosen.panels;
    }
  }

  /// For more rows. While the tiles work on one panel, each prefetches its share of the next, or of `after`.
  void sweep(TileArgs args, std::uintptr_t after) const {
    args.prefetch_step = ceil_div(kCacheLine, ceil_div(args.rows, kernel.rows));
    for (int64_t left = panels; left > 0; --left, next_panels(args, 1)) {
      TileArgs part = args;
      part.prefetch = left > 1 ? as_number(args.b) + args.panel_stride : after;
      for_each_tile(args.rows, kernel.rows, [&](Range rows) {
        part.rows = rows.count;
        prefetch_sums(part);
        tile(rows.count).run(part);
        part.a += rows.count * part.a_stride;
        part.start += rows.count * part.start_stride;
        part.sums += rows.count * part.sums_stride;
        part.prefetch += lines * part.prefetch_step;
      });
    }
  }
};

}  // namespace

/// How much of the depth one pass covers. A lies as [pass][row].
int64_t DensePanels::pass_depth(int64_t rows) const {
  const int64_t longest = pass_elements_ / rows / 64 * 64;
  return round_up(ceil_div(depth_, ceil_div(depth_, longest)), 64);
}

int64_t DensePanels::packed_bytes(int64_t rows, DType /*type*/) const {
  const int64_t pass = pass_depth(rows);
  return ceil_div(depth_, pass) * rows * packed_stride(pass);
}

void DensePanels::pack_row(const PackedRows& to, int64_t index, const std::byte* row,
                           std::span<const std::int32_t> /*order*/) const {
  const int64_t pass = pass_depth(to.count);
  std::byte* place = to.data + index * packed_stride(pass);
  for (int64_t k = 0; k < depth_; k += pass, place += to.count * packed_stride(pass))
    kernel(to.type).pack_row(place, row + k * size_of(to.type), std::min(pass, depth_ - k));
}

void DensePanels::multiply(const Task& task) const {
  const GemmKernel& gemm = kernel(task.rows.type);
  const int64_t step_bytes = table_->panel_columns * size_of(type_);
  const int64_t pass = pass_depth(task.rows.count);
  TileArgs args{};
  args.a = task.rows.data;
  args.a_stride = packed_stride(pass);
  args.panel_stride = panel_bytes_;
  args.rows = task.rows.count;
  args.sums_stride = task.sums_stride;
  for (int64_t k = 0; k < depth_; k += pass, args.a += args.rows * args.a_stride) {
    args.depth = round_up(std::min(pass, depth_ - k), gemm.depth_step);
    args.start_stride = k == 0 ? 0 : task.sums_stride;
    const Pass sweeper{gemm, table_->panel_columns, task.panels, args.depth * step_bytes / kCacheLine};
    for (const PanelRun& run : task.runs) {
      args.b = run.first + k * step_bytes;
      args.start = k == 0 ? run.start : run.sums;
      args.sums = run.sums;
      if (args.rows <= std::min(gemm.rows, GemmKernel::kMaxRows)) {
        sweeper.stream(args);
      } else {
        const int64_t next_pass = k + pass < depth_ ? (k + pass) * step_bytes : task.panels * panel_bytes_;
        sweeper.sweep(args, task.after(run, k * step_bytes, next_pass));
      }
    }
  }
  if (gemm.release != nullptr) gemm.release();
}

}  // namespace symfuse::detail
