// AMX, for dense int8 and bf16, on the panels of AVX-512. Tests compile it against stand-ins for its instructions.
//
// A tile register holds up to 16 rows of 64 bytes. Tiles 0 to 3 are sums, two by two; 4 and 5 are rows of A; 6 and 7
// are 16 steps of 16 columns of B.

#include "kernels/cpu/avx512.h"
#include "kernels/cpu/micro_kernel.h"

namespace symfuse::detail {
namespace {

constexpr int kTileRows = 16;
constexpr int kTileBytes = 64;
constexpr int kStepBytes = Avx512::kPanelVectors * kTileBytes;

/// As ldtilecfg reads it.
struct alignas(64) TileShapes {
  std::uint8_t palette = 1;
  std::uint8_t reserved[15] = {};
  std::uint16_t bytes[16] = {};
  std::uint8_t rows[16] = {};
};

/// Every call sets the shapes anew, since other code on this thread may have changed them.
void set_shapes(int64_t rows) {
  const int64_t upper = min<int64_t>(rows, kTileRows);
  const int64_t heights[] = {upper, upper, rows - upper, rows - upper, upper, rows - upper, kTileRows, kTileRows};
  TileShapes shapes;
  for (int tile = 0; tile < 8; ++tile) {
    shapes.rows[tile] = static_cast<std::uint8_t>(heights[tile]);
    shapes.bytes[tile] = heights[tile] > 0 ? kTileBytes : 0;
  }
  asm volatile("" : : "r"(&shapes) : "memory");  // GCC does not know all that the tile instructions read.
  _tile_loadconfig(&shapes);
}

/// A is unsigned, as for vpdpbusd.
struct Int8Tiles {
  static constexpr int kDepth = 64;

  SYMFUSE_INLINE static void multiply_upper() {
    _tile_dpbusd(0, 4, 6);
    _tile_dpbusd(1, 4, 7);
  }
  SYMFUSE_INLINE static void multiply_lower() {
    _tile_dpbusd(2, 5, 6);
    _tile_dpbusd(3, 5, 7);
  }
};

struct Bf16Tiles {
  static constexpr int kDepth = 32;

  SYMFUSE_INLINE static void multiply_upper() {
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
  }
  SYMFUSE_INLINE static void multiply_lower() {
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
};

/// The half of a panel that begins `left` bytes into each step. Returns where prefetching has got to.
template <class Tiles>
std::uintptr_t multiply_half_panel(const TileArgs& args, int64_t left, std::uintptr_t prefetch) {
  const bool has_lower = args.rows > kTileRows;
  const std::byte* const start = args.start + left;
  _tile_loadd(0, start, args.start_stride);
  _tile_loadd(1, start + kTileBytes, args.start_stride);
  if (has_lower) {
    _tile_loadd(2, start + kTileRows * args.start_stride, args.start_stride);
    _tile_loadd(3, start + kTileRows * args.start_stride + kTileBytes, args.start_stride);
  }
  const std::byte* a = args.a;
  const std::byte* b = args.b + left;
  for (int64_t k = 0; k < args.depth; k += Tiles::kDepth, a += kTileBytes, b += int64_t{kTileRows} * kStepBytes) {
    for (int line = 0; line < 2 * kTileRows; ++line, prefetch += args.prefetch_step)
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch), 0, 2);
    _tile_loadd(4, a, args.a_stride);
    _tile_loadd(6, b, kStepBytes);
    _tile_loadd(7, b + kTileBytes, kStepBytes);
    Tiles::multiply_upper();
    if (!has_lower) continue;
    _tile_loadd(5, a + kTileRows * args.a_stride, args.a_stride);
    Tiles::multiply_lower();
  }
  std::byte* const sums = args.sums + left;
  _tile_stored(0, sums, args.sums_stride);
  _tile_stored(1, sums + kTileBytes, args.sums_stride);
  if (has_lower) {
    _tile_stored(2, sums + kTileRows * args.sums_stride, args.sums_stride);
    _tile_stored(3, sums + kTileRows * args.sums_stride + kTileBytes, args.sums_stride);
  }
  return prefetch;
}

template <class Tiles>
void multiply_tiles(const TileArgs& args) {
  set_shapes(args.rows);
  multiply_half_panel<Tiles>(args, kStepBytes / 2, multiply_half_panel<Tiles>(args, 0, args.prefetch));
}

/// A thread with live tiles has 8 KiB more to save at each switch, and keeps its core from the deepest sleep.
void release_tiles() { _tile_release(); }

template <class Tiles>
constexpr GemmKernel tile_kernel(int a_offset, PackRow pack_row) {
  GemmKernel kernel{Tiles::kDepth / kTileRows, Tiles::kDepth, 2 * kTileRows, a_offset, pack_row, {}, {}, release_tiles};
  for (int i = 0; i < GemmKernel::kMaxRows; ++i) kernel.tile[i] = kernel.wide[i] = {multiply_tiles<Tiles>, 1};
  return kernel;
}

}  // namespace

constinit const GemmKernel kAmxBf16Gemm = tile_kernel<Bf16Tiles>(0, copy_bf16);
constinit const GemmKernel kAmxInt8Gemm = tile_kernel<Int8Tiles>(128, Int8Product<Avx512, 6, 128>::pack_row);

}  // namespace symfuse::detail
