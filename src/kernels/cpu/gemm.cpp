#include "kernels/cpu/gemm.h"

#include <algorithm>
#include <atomic>

namespace symfuse::detail {
namespace {

// Scratch holds the sums and then the packed rows of A. An odd number of cache lines between rows spreads them over
// the cache's sets.
constexpr int64_t kSumsBytes = kBlockRows * (4 * kBlockColumns + kCacheLine);
constexpr int64_t kPackedBytes = ThreadPool::kScratchBytes - kSumsBytes;

constexpr int64_t packed_stride(int64_t depth) {
  return round_up(kPackedBytesPerDepth * depth, 2 * kCacheLine) + kPackedRowSlack;
}

/// How much of the depth one pass covers. Every pass loads and stores the sums once more, so passes are as long as
/// keeps the packed rows in or near L2.
int64_t pass_depth(const PackedPanels& b, int64_t rows) {
  constexpr int64_t kFloatElements = 144 * kKiB;
  constexpr int64_t kInt8Elements = 256 * kKiB;
  static_assert(kPackedBytesPerDepth * kInt8Elements + kBlockRows * kPackedRowSlack <= kPackedBytes);
  const int64_t longest = (b.element_size == 1 ? kInt8Elements : kFloatElements) / rows / 64 * 64;
  return round_up(ceil_div(b.depth, ceil_div(b.depth, longest)), 64);
}

std::uintptr_t address(const std::byte* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

void next_panels(TileArgs& args, int64_t panels, int64_t panel_columns) {
  args.b += panels * args.panel_stride;
  args.start += panels * panel_columns * 4;
  args.sums += panels * panel_columns * 4;
}

/// The sums of a block outgrow L2, so a tile fetches those that it will need for the next panel.
void prefetch_sums(const TileArgs& tile, int64_t rows, int64_t panel_columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t byte = 0; byte < 4 * panel_columns; byte += kCacheLine) {
      __builtin_prefetch(tile.sums + row * tile.sums_stride + 4 * panel_columns + byte, 1, 2);
    }
  }
}

/// One pass of a single tile. It is bound by memory, and reads several panels at once if it has the registers.
void stream_panels(TileArgs args, const PackedPanels& b, int64_t rows, int64_t panels) {
  constexpr int64_t kAhead = 512;
  args.prefetch_step = kCacheLine;
  while (panels > 0) {
    const TileKernel& wide = b.kernel->wide[rows - 1];
    const TileKernel& kernel = panels >= wide.panels ? wide : b.kernel->tile[rows - 1];
    args.prefetch = address(args.b) + kAhead;
    // The kernel's own prefetches leave out the start of the panels that come next.
    for (int64_t next = kernel.panels; next < 2 * kernel.panels; ++next) {
      for (int64_t byte = 0; byte < kAhead; byte += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(address(args.b) + next * args.panel_stride + byte), 0, 2);
      }
    }
    kernel.run(args);
    next_panels(args, kernel.panels, b.panel_columns);
    panels -= kernel.panels;
  }
}

/// One pass of several tiles. While they work on one panel, each prefetches its share of the next, or of `after`.
void sweep_panels(TileArgs args, const PackedPanels& b, int64_t rows, int64_t panels, std::uintptr_t after) {
  const int64_t tiles = ceil_div(rows, b.kernel->rows);
  const int64_t height = rows / tiles;
  const int64_t taller = rows % tiles;
  const int64_t lines = args.depth * b.panel_columns * b.element_size / kCacheLine;
  args.prefetch_step = ceil_div(kCacheLine, tiles);
  for (; panels > 0; --panels, next_panels(args, 1, b.panel_columns)) {
    TileArgs tile = args;
    tile.prefetch = panels > 1 ? address(args.b) + args.panel_stride : after;
    for (int64_t index = 0; index < tiles; ++index) {
      const int64_t tile_rows = height + (index < taller ? 1 : 0);
      prefetch_sums(tile, tile_rows, b.panel_columns);
      b.kernel->tile[tile_rows - 1].run(tile);
      tile.a += tile_rows * tile.a_stride;
      tile.start += tile_rows * tile.start_stride;
      tile.sums += tile_rows * tile.sums_stride;
      tile.prefetch += lines * tile.prefetch_step;
    }
  }
}

}  // namespace

void for_each_task(ThreadPool& pool, int64_t blocks, int64_t columns, GemmTask task) {
  constexpr int64_t kNarrowest = 128;  // A multiple of every panel's width.
  const int64_t total = blocks * columns;
  const int64_t usual = round_up(ceil_div(columns, ceil_div(columns, kBlockColumns)), kNarrowest);
  const int64_t threads = std::min<int64_t>(pool.threads(), ceil_div(total, kNarrowest));
  std::atomic<int64_t> cursor = 0;
  pool.parallel_for(threads, [&](int64_t /*thread*/, std::byte* scratch) {
    for (int64_t next = cursor.load(); next < total;) {
      const int64_t fair = threads == 1 ? usual : round_up(ceil_div(total - next, 2 * threads), kNarrowest);
      const int64_t width = std::min({usual, fair, columns - next % columns});
      if (!cursor.compare_exchange_weak(next, next + width)) continue;
      task(next / columns, {next % columns, width}, scratch);
      next = cursor.load();
    }
  });
}

Sums multiply_block(std::span<const std::byte* const> rows, const PackedPanels& b, Range columns, std::byte* scratch) {
  const auto height = static_cast<int64_t>(rows.size());
  const int64_t panels = columns.count / b.panel_columns;
  const int64_t pass = b.depth > 0 ? pass_depth(b, height) : 0;
  const int64_t pass_bytes = pass * b.panel_columns * b.element_size;
  const Sums sums{scratch, round_up(4 * columns.count, 2 * kCacheLine) + kCacheLine};
  std::byte* const packed = scratch + height * sums.stride;
  const std::byte* const first_panel = b.panels + columns.first / b.panel_columns * b.panel_bytes;

  if (b.depth == 0) std::fill(sums.data, packed, std::byte{0});

  TileArgs args{};
  args.a = packed;
  args.a_stride = packed_stride(pass);
  args.panel_stride = b.panel_bytes;
  args.start = b.start + 4 * columns.first;
  args.sums = sums.data;
  args.sums_stride = sums.stride;
  for (int64_t k = 0; k < b.depth; k += pass) {
    const int64_t depth = std::min(pass, b.depth - k);
    for (int64_t row = 0; row < height; ++row) {
      b.kernel->pack_row(packed + row * args.a_stride, rows[row] + k * b.element_size, depth);
    }
    args.b = first_panel + k / pass * pass_bytes;
    args.depth = round_up(depth, kDepthStep);
    if (height <= b.kernel->rows) {
      stream_panels(args, b, height, panels);
    } else {
      const bool last = k + pass >= b.depth;  // Then the next task most likely goes on with the next columns.
      sweep_panels(args, b, height, panels,
                   last ? address(first_panel) + panels * b.panel_bytes : address(args.b) + pass_bytes);
    }
    args.start = sums.data;
    args.start_stride = sums.stride;
  }
  return sums;
}

}  // namespace symfuse::detail
