#pragma once

// The two products for a few queries, which would not repay the panels: rows become steps in registers, and are
// multiplied there. Each sum takes its steps in the micro-kernel's order, and so has the same bits.

#include "kernels/cpu/attention/packing.h"

namespace symfuse::detail {
namespace {

/// Fetches `kFetchedAtOnce` lines. Spread through a loop like this, none is dropped for want of a free request.
SYMFUSE_INLINE void fetch_ahead(FetchCursor& ahead) {
  SYMFUSE_UNROLL for (int line = 0; line < kFetchedAtOnce; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead.run.begin + line * ahead.step), 0, 2);
  }
  ahead.run.begin += kFetchedAtOnce * ahead.step;
  if (__builtin_expect(ahead.run.begin >= ahead.run.end, 0)) {
    ahead.run = *ahead.later_runs++;
    if (ahead.run.end == kNoEnd) ahead.step = 0;
  }
}

template <class Sum>
SYMFUSE_INLINE Sum word_at(const std::byte* word) {
  return splat<Sum>(load<decltype(+Sum{}[0])>(word));
}

/// For a word that is used once. An instruction set may have a way to broadcast it within the product.
template <class Product, class Sum>
SYMFUSE_INLINE void accumulate_word(Sum& sum, const std::byte* word, Sum step) {
  if constexpr (requires { Product::accumulate_word(sum, word, step); }) {
    Product::accumulate_word(sum, word, step);
  } else {
    Product::accumulate(sum, word_at<Sum>(word), step);
  }
}

template <class Isa, class Row, class Product, int kRows>
void multiply_keys(const DirectArgs& shared) {
  using Sum = typename Product::Sum;
  constexpr int kLanes = Isa::kLanes;
  const DirectArgs args = shared;
  FetchCursor ahead = *args.ahead;
  for (int64_t key = args.first; key < args.end; key += kLanes) {
    const Scales<kLanes> scales(args.measures + key);
    Sum sums[kRows] = {};
    const auto multiply = [&](int64_t first_step, const Sum(&square)[kLanes]) __attribute__((always_inline)) {
      const std::byte* queries[kRows];
      SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) queries[row] =
          opaque(args.a + row * args.a_stride + 4 * first_step);
      SYMFUSE_UNROLL for (int step = 0; step < kLanes; ++step) {
        if (step % (16 / kLanes * kFetchedAtOnce) == 0) fetch_ahead(ahead);
        SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
          accumulate_word<Product>(sums[row], queries[row] + 4 * step, square[step]);
        }
      }
    };
    read_keys<Isa, Row, Product::kDepthPerStep>(args.rows + key, scales.of, args.count, multiply);
    SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) store(args.sums + row * kChunk + key, sums[row]);
  }
  *args.ahead = ahead;
}

template <class Isa, class Row, class Product, int kRows>
void multiply_values(const DirectArgs& shared) {
  using Sum = typename Product::Sum;
  constexpr int kLanes = Isa::kLanes;
  constexpr int kPerStep = Product::kDepthPerStep;
  const DirectArgs args = shared;
  FetchCursor ahead = *args.ahead;
  const Scales<kChunk> scales(args.measures);
  for_each_vector<2 * kLanes>(
      args.count, [&](int64_t done, int64_t count) __attribute__((always_inline)) {
        Sum sums[kRows][2] = {};
        for (int64_t step = args.first / kPerStep; step < args.end / kPerStep; ++step) {
          if (step % (16 / kLanes * kFetchedAtOnce / 2) == 0) fetch_ahead(ahead);
          const auto two = read_values<Isa, Row, kPerStep>(args.rows, scales.of, step, args.element + done, count);
          SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
            const Sum weights = word_at<Sum>(args.a + 4 * (row * kChunk + step));
            Product::accumulate(sums[row][0], weights, two.low);
            Product::accumulate(sums[row][1], weights, two.high);
          }
        }
        SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
          store(args.sums + row * kChunk + done, sums[row][0]);
          store(args.sums + row * kChunk + done + kLanes, sums[row][1]);
        }
      });
  *args.ahead = ahead;
}

/// In pairs, spare rows save on kernels. In floats they might hold subnormals, which some CPUs are slow to multiply.
template <class Isa, class Row, class Product, int kQueries>
constexpr void add_direct_kernels(KvKernels& kernels) {
  if constexpr (kQueries > 0) {
    constexpr int kRows = Product::kDepthPerStep == 1 ? kQueries : kQueries <= 2 ? 2 : (kQueries + 3) & -4;
    kernels.direct[kQueries - 1] = {multiply_keys<Isa, Row, Product, kRows>, multiply_values<Isa, Row, Product, kRows>};
    add_direct_kernels<Isa, Row, Product, kQueries - 1>(kernels);
  }
}

}  // namespace
}  // namespace symfuse::detail
