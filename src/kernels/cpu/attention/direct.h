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
      const std::byte* next = args.a + 4 * first_step;
      // The square fills half of the registers, so the sums of many rows take turns in the others.
      constexpr int kAtOnce = kRows < 8 ? kRows : 8;
      _Pragma("GCC unroll 1") for (int first = 0; first < kRows; first += kAtOnce) {
        const std::byte* queries[kAtOnce];
        Sum own[kAtOnce];
        SYMFUSE_UNROLL for (int row = 0; row < kAtOnce; ++row, next += args.a_stride) {
          queries[row] = opaque(next);
          own[row] = sums[first + row];
        }
        SYMFUSE_UNROLL for (int step = 0; step < kLanes; ++step) {
          if (step % (16 / kLanes * kFetchedAtOnce * kRows / kAtOnce) == 0) fetch_ahead(ahead);
          SYMFUSE_UNROLL for (int row = 0; row < kAtOnce; ++row) {
            accumulate_word<Product>(own[row], queries[row] + 4 * step, square[step]);
          }
        }
        SYMFUSE_UNROLL for (int row = 0; row < kAtOnce; ++row) sums[first + row] = own[row];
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
  // With many rows, the registers have room for the sums of only one vector of the two.
  constexpr int kAtOnce = kRows > 8 ? 1 : 2;
  for_each_vector<2 * kLanes>(
      args.count, [&](int64_t done, int64_t count) __attribute__((always_inline)) {
        SYMFUSE_UNROLL for (int first = 0; first < 2; first += kAtOnce) {
          Sum sums[kRows][kAtOnce] = {};
          for (int64_t step = args.first / kPerStep; step < args.end / kPerStep; ++step) {
            if (step % (16 / kLanes * kFetchedAtOnce / kAtOnce) == 0) fetch_ahead(ahead);
            const auto two = read_values<Isa, Row, kPerStep>(args.rows, scales.of, step, args.element + done, count);
            SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
              const std::byte* const weights = args.a + 4 * (row * kChunk + step);
              if constexpr (kAtOnce == 1) {
                accumulate_word<Product>(sums[row][0], weights, first == 0 ? two.low : two.high);
              } else {
                Product::accumulate(sums[row][0], word_at<Sum>(weights), two.low);
                Product::accumulate(sums[row][1], word_at<Sum>(weights), two.high);
              }
            }
          }
          SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
            SYMFUSE_UNROLL for (int v = 0; v < kAtOnce; ++v)
                store(args.sums + row * kChunk + done + int64_t{first + v} * kLanes, sums[row][v]);
          }
        }
      });
  *args.ahead = ahead;
}

/// In pairs, spare rows save on kernels. In floats they might hold subnormals, which some CPUs are slow to multiply.
template <class Isa, class Row, class Product, int kQueries>
constexpr void add_direct_kernels(KvKernels& kernels) {
  if constexpr (kQueries > 0) {
    constexpr int kRounded = kQueries <= 2 ? 2 : kQueries <= 4 ? 4 : kQueries <= 8 ? 8 : 16;
    constexpr int kRows = Product::kDepthPerStep == 1 ? kQueries : kRounded;
    kernels.direct[kQueries - 1] = {multiply_keys<Isa, Row, Product, kRows>, multiply_values<Isa, Row, Product, kRows>};
    add_direct_kernels<Isa, Row, Product, kQueries - 1>(kernels);
  }
}

}  // namespace
}  // namespace symfuse::detail
