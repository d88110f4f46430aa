#pragma once

// The micro-kernel for dense weights, written once. It vectorizes along the columns and adds each product to its sum in
// the order of the depth, so a sum's bits do not depend on the tile that it falls in.
//
// A `Product` says how one type of weights is multiplied. A *step* is 32 bits of every column of a panel, and has
// `kParts` parts, each of which meets one 32-bit word of A.

#include "kernels/cpu/row_kernels.h"
#include "kernels/cpu/simd.h"

namespace symfuse::detail {
namespace {

/// Two steps of int8, which is what one turn of the loop takes.
inline constexpr int kDepthStep = 8;

template <class Isa, class Format>
struct FloatProduct {
  using Sum = typename Isa::F32;
  static constexpr int kRows = Isa::kFloatRows;
  static constexpr int kDepthPerStep = 4 / Format::kBytes;
  static constexpr int kParts = kDepthPerStep;
  static constexpr int kGroup = 1;
  static constexpr int kOffset = 0;

  SYMFUSE_INLINE static Sum weights(const std::byte* step, int part, int vector) {
    return Format::read(step + (part * Isa::kPanelVectors + vector) * Isa::kLanes * Format::kBytes);
  }
  SYMFUSE_INLINE static void accumulate(Sum& sum, Sum a, Sum b) { accumulate_floats<Isa>(sum, a, b); }
};

/// `PackRow` for every `FloatProduct`.
template <class Isa, class Format>
void pack_floats(std::byte* packed, const std::byte* row, int64_t count) {
  widen<Isa, Format>(reinterpret_cast<float*>(packed), row, count);
  std::memset(packed + 4 * count, 0, 4 * kDepthStep);
}

/// A lane holds two bf16 of one column. A shift or a mask widens either, where a conversion would need a shuffle.
template <class Isa>
struct Bf16Product : FloatProduct<Isa, Bf16<Isa>> {
  static constexpr int kGroup = 2;

  SYMFUSE_INLINE static typename Isa::F32 weights(const std::byte* step, int part, int vector) {
    const auto pairs = load<typename Isa::U32>(step + vector * Isa::kLanes * 4);
    return bits_as<typename Isa::F32>(part == 0 ? pairs << 16 : pairs & 0xffff0000U);
  }
};

/// A lane holds four int8 of one column. An instruction set adds `accumulate`. Sums wrap, so an offset cancels exactly.
template <class Isa, int kTileRows, int kAOffset>
struct Int8Product {
  using Sum = typename Isa::U32;
  static constexpr int kRows = kTileRows;
  static constexpr int kDepthPerStep = 4;
  static constexpr int kParts = 1;
  static constexpr int kGroup = 4;
  static constexpr int kOffset = kAOffset;

  SYMFUSE_INLINE static Sum weights(const std::byte* step, int /*part*/, int vector) {
    return load<Sum>(step + vector * Isa::kLanes * 4);
  }

  static void pack_row(std::byte* packed, const std::byte* row, int64_t count) {
    using Bytes = typename Isa::Bytes;
    for_each_vector<sizeof(Bytes)>(count, [=](int64_t i, int64_t lanes) {
      store(packed + i, load_first<Bytes>(row + i, lanes) + std::uint8_t{kOffset});
    });
  }
};

template <class Isa, class Product, int kRows, int kPanels>
void multiply_tile(const TileArgs& args) {
  using Sum = typename Product::Sum;
  constexpr int kVectors = Isa::kPanelVectors;
  constexpr int kStepBytes = kVectors * sizeof(Sum);
  const int64_t a_stride = args.a_stride;
  const int64_t panel_stride = args.panel_stride;
  const int64_t prefetch_step = args.prefetch_step;
  // When many tiles share the prefetching, a turn's prefetches all fall into one line, and the spare ones take time.
  constexpr int kLines = 2 * kStepBytes / 64;
  const bool one_prefetch_suffices = kLines > 2 && kRows > 4 && kLines * prefetch_step <= 64;

  Sum sums[kRows][kPanels * kVectors];
  SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
    SYMFUSE_UNROLL for (int v = 0; v < kPanels * kVectors; ++v) {
      sums[row][v] = load<Sum>(args.start + row * args.start_stride + v * sizeof(Sum));
    }
  }

  const std::byte* a = args.a;
  const std::byte* const end = args.b + args.depth / Product::kDepthPerStep * kStepBytes;
  std::uintptr_t prefetch = args.prefetch;
  for (const std::byte* b = args.b; b != end; b += int64_t{2} * kStepBytes, a += int64_t{2} * Product::kParts * 4) {
    SYMFUSE_UNROLL for (int line = 0; line < kLines; ++line) {
      if (line == 1 && one_prefetch_suffices) break;
      SYMFUSE_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        __builtin_prefetch(reinterpret_cast<const void*>(prefetch + line * prefetch_step + panel * panel_stride), 0, 2);
      }
    }
    prefetch += kLines * prefetch_step;
    SYMFUSE_UNROLL for (int word = 0; word < 2 * Product::kParts; ++word) {
      asm volatile("" ::: "memory");  // Loading a step again for its second part is cheaper than the spill to keep it.
      SYMFUSE_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        const std::byte* step = b + panel * panel_stride + word / Product::kParts * kStepBytes;
        Sum weights[kVectors];
        SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] =
            Product::weights(step, word % Product::kParts, v);
        SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
          const Sum value =
              bits_as<Sum>(splat<typename Isa::U32>(load<std::uint32_t>(a + row * a_stride + int64_t{4} * word)));
          SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
            Product::accumulate(sums[row][panel * kVectors + v], value, weights[v]);
          }
        }
      }
    }
  }

  SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
    if constexpr (requires { Product::kHasResiduals; }) Product::add_residuals(sums[row], args, row);
    SYMFUSE_UNROLL for (int v = 0; v < kPanels * kVectors; ++v) {
      store(args.sums + row * args.sums_stride + v * sizeof(Sum), sums[row][v]);
    }
  }
}

template <class Isa, class Product, int kRows = Product::kRows>
constexpr GemmKernel gemm_kernel(PackRow pack_row) {
  if constexpr (kRows == 0) {
    return {Product::kGroup, kDepthStep, Product::kRows, Product::kOffset, pack_row, {}, {}, nullptr};
  } else {
    // Eight independent sums cover the latency of two multiply-add units. One or two rows need more panels for that.
    constexpr int kSums = kRows * Isa::kPanelVectors;
    constexpr int kPanels = kSums < 8 ? 8 / kSums : 1;
    GemmKernel kernel = gemm_kernel<Isa, Product, kRows - 1>(pack_row);
    kernel.tile[kRows - 1] = {multiply_tile<Isa, Product, kRows, 1>, 1};
    kernel.wide[kRows - 1] = {multiply_tile<Isa, Product, kRows, kPanels>, kPanels};
    return kernel;
  }
}

}  // namespace
}  // namespace symfuse::detail
