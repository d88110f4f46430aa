#pragma once

// From the products of queries and keys to the weights of the values, and the sums that follow. A lane keeps its
// columns whichever of them a band has, and a hidden column adds zero, so a query's bits do not depend on its band.

#include <numbers>

#include "kernels/cpu/attention/packing.h"

namespace symfuse::detail {
namespace {

inline constexpr float kHidden = -__builtin_inff();

/// 2^x is `power` * (1 + `fraction` * `quotient`), within 2e-7. From x = -127 down `power` is 0. NaN stays NaN.
///
/// Each step waits for the one before, so several vectors take it in turn. One after the other, they would fill the
/// CPU's queues with waiting instructions.
template <class Isa, int kCount = 1>
struct Exp2 {
  using F32 = typename Isa::F32;

  template <class Exponent>
  SYMFUSE_INLINE explicit Exp2(Exponent exponent) {
    constexpr float kRounder = 0x1.8p23F + 127;  // Adding it leaves the nearest integer's exponent in the low bits.
    constexpr float kFactors[] = {0x1.5bba14p-10F, 0x1.3cea88p-7F, 0x1.c6b752p-5F, 0x1.ebf9bcp-3F,
                                  std::numbers::ln2_v<float> - 0x1.8p-23F};
    SYMFUSE_UNROLL for (int i = 0; i < kCount; ++i) {
      const F32 x = max(splat<F32>(-127.F), exponent(i));
      const F32 rounded = x + kRounder;
      power[i] = bits_as<F32>(bits_as<typename Isa::U32>(rounded) << 23);
      fraction[i] = x - (rounded - kRounder);
      quotient[i] = splat<F32>(kFactors[0]);
    }
    SYMFUSE_UNROLL for (int term = 1; term < 5; ++term) {
      SYMFUSE_UNROLL for (int i = 0; i < kCount; ++i) {
        quotient[i] = Isa::multiply_add(quotient[i], fraction[i], splat<F32>(kFactors[term]));
      }
    }
  }
  SYMFUSE_INLINE explicit Exp2(F32 x) : Exp2([x](int /*index*/) { return x; }) {}

  SYMFUSE_INLINE F32 value(int i = 0) const {
    return Isa::multiply_add(quotient[i], fraction[i], splat<F32>(1.F)) * power[i];
  }
  /// 2^x - 1, which keeps its digits near x = 0.
  SYMFUSE_INLINE F32 minus_one() const { return quotient[0] * fraction[0] * power[0] + (power[0] - 1); }

  F32 power[kCount];
  F32 fraction[kCount];
  F32 quotient[kCount];
};

template <class Isa, class F32>
SYMFUSE_INLINE F32 soft_capped(F32 score, float cap) {
  const F32 decay = Exp2<Isa>(min(score, -score) * (2 * std::numbers::log2e_v<float> / cap)).minus_one();
  const F32 magnitude = -cap * decay / (2 + decay);
  return score < 0 ? -magnitude : magnitude;
}

/// Turns a row of products into scores, and returns the largest in each lane. All variants are here.
template <class Isa, bool kHasVariants>
SYMFUSE_INLINE typename Isa::F32 score_row(const Band& band, int64_t row) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  const Query query = band.queries[row];
  float* const scores = band.scores + row * kChunk;
  F32 largest = splat<F32>(-__FLT_MAX__);
  SYMFUSE_UNROLL_BY_8 for (int64_t i = band.first; i < band.end; i += Isa::kLanes) {
    const F32 key_lengths = load<F32>(band.key_lengths + i);
    F32 score = __builtin_convertvector(load<I32>(scores + i), F32) * (key_lengths * query.step);
    if constexpr (kHasVariants) {
      if (band.float_scores != nullptr) {
        const F32 in_floats = load<F32>(band.float_scores + row * kChunk + i);
        score = key_lengths * query.length > band.longest_in_pairs ? in_floats : score;
      }
      if (band.soft_cap != 0) score = soft_capped<Isa>(score, band.soft_cap);
      if (query.slope != 0) {
        const I32 offset = load<I32>(band.positions + i) - query.position;
        score -= query.slope * __builtin_convertvector(max(offset, -offset), F32);
      }
      if (query.sight.bias != nullptr) {
        const F32 bias = load<F32>(query.sight.bias + i);
        score = bias == kHidden ? bias : score + bias;
      }
      const I32 columns = lane_numbers<I32>() + static_cast<int32_t>(i);
      score = columns >= query.sight.first ? score : splat<F32>(kHidden);
      score = columns < query.sight.end ? score : splat<F32>(kHidden);
    }
    store(scores + i, score);
    largest = max(score, largest);
  }
  return largest;
}

/// Turns a row of scores into weights. For values in pairs, a weight takes in its value's peak.
template <class Isa, bool kInPairs, int kCount>
SYMFUSE_INLINE void exponentiate_row(const Band& band, int64_t row) {
  using F32 = typename Isa::F32;
  float* const scores = band.scores + row * kChunk;
  const float top = band.totals[row].top;
  F32 sums{};
  F32 weighted_sums{};
  for (int64_t first = band.first; first < band.end; first += kCount * Isa::kLanes) {
    const Exp2<Isa, kCount> weights([=](int i) { return load<F32>(scores + first + i * Isa::kLanes) - top; });
    SYMFUSE_UNROLL for (int i = 0; i < kCount; ++i) {
      F32 weight = weights.value(i);
      sums += weight;
      if constexpr (kInPairs) weighted_sums += weight *= load<F32>(band.value_peaks + first + i * Isa::kLanes);
      store(scores + first + i * Isa::kLanes, weight);
    }
  }
  band.totals[row].sum = sum_of_lanes(sums);
  // The larger of two halves bounds each weight, and half of their sum.
  const auto four = fold_to_four<float>(weighted_sums, [](auto a, auto b) { return a + b; });
  band.blends[row].step = kInPairs ? max(max(four[0] + four[2], four[1] + four[3]), kLeastPeak) : 1;
}

template <class Isa>
SYMFUSE_INLINE void pair_up_row(const Band& band, int64_t row) {
  using F32 = typename Isa::F32;
  float* const weights = band.scores + row * kChunk;
  const F32 scale = splat<F32>(kMostSteps / band.blends[row].step);
  band.blends[row].step *= 1 / (kMostSteps * kMostSteps);
  SYMFUSE_UNROLL_BY_8 for (int64_t i = band.first; i < band.end; i += 2 * Isa::kLanes)
      store(weights + i / 2, pair_up<Isa>(load<F32>(weights + i), scale, load<F32>(weights + i + Isa::kLanes), scale));
}

/// Each step ends by folding a row's lanes, which takes long. So it runs over all rows before the next needs it.
template <class Isa, int kCount>
SYMFUSE_INLINE void weigh_columns(const Band band) {  // Stores cannot change a copy.
  const bool has_variants = band.float_scores != nullptr || band.soft_cap != 0;
  for (int64_t row = 0; row < band.rows; ++row) {
    const Query& query = band.queries[row];
    const bool sees_all = query.sight.bias == nullptr && query.sight.first == band.first && query.sight.end == band.end;
    const auto largest = has_variants || query.slope != 0 || !sees_all ? score_row<Isa, true>(band, row)
                                                                       : score_row<Isa, false>(band, row);
    band.totals[row].top = __builtin_ceilf(largest_of_lanes(largest));
  }
  if (band.value_peaks == nullptr) {
    for (int64_t row = 0; row < band.rows; ++row) exponentiate_row<Isa, false, kCount>(band, row);
    return;
  }
  for (int64_t row = 0; row < band.rows; ++row) exponentiate_row<Isa, true, kCount>(band, row);
  for (int64_t row = 0; row < band.rows; ++row) pair_up_row<Isa>(band, row);
}

/// Most bands have all columns, and with that known the loops unroll.
template <class Isa>
void weigh(const Band& band) {
  if (band.first != 0 || band.end != kChunk) return weigh_columns<Isa, Isa::kPanelVectors>(band);
  Band whole = band;
  whole.first = 0;
  whole.end = kChunk;
  weigh_columns<Isa, 2 * Isa::kPanelVectors>(whole);
}

/// Values that are not kept are not read: they may never have been written.
template <class Isa, class Part>
void blend(const BlendArgs& shared) {
  using F32 = typename Isa::F32;
  const BlendArgs args = shared;
  for (int64_t row = 0; row < args.rows; ++row) {
    const auto [keep, add, step] = args.blends[row];
    if (add == 0) continue;
    float* const values = args.values + row * args.values_stride;
    const float* const parts = args.parts + row * args.parts_stride;
    for (int64_t i = 0; i < args.width; i += Isa::kLanes) {
      const F32 part = __builtin_convertvector(load<Part>(parts + i), F32) * step * add;
      store(values + i, keep == 0 ? part : Isa::multiply_add(load<F32>(values + i), splat<F32>(keep), part));
    }
  }
}

template <class Isa>
void normalize(float* values, int64_t width, Total total, float sink) {
  using F32 = typename Isa::F32;
  const F32 factor = 1 / (total.sum + Exp2<Isa>(splat<F32>(min(127.F, sink - total.top))).value());
  // Adding zero drops the sign of a zero, which alone could show whether an empty state was merged in.
  for (int64_t i = 0; i < width; i += Isa::kLanes)
    store(values + i, total.sum == 0 ? F32{} : load<F32>(values + i) * factor + 0.F);
}

/// A mask of bytes, as a float format that reads as its bias.
template <class Isa>
struct KeptBytes {
  using F32 = typename Isa::F32;
  static constexpr int64_t kBytes = 1;

  SYMFUSE_INLINE static F32 read(const void* from, int64_t lanes) {
    return Isa::from_int8(load_first<typename Isa::I8>(from, lanes)) == 0 ? splat<F32>(kHidden) : F32{};
  }
};

template <class Isa, class Format>
MaskSummary read_mask(float* bias, const std::byte* mask, int64_t count) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  constexpr int32_t kBiased = 1 << 16;
  I32 tally{};
  I32 from_the_end{};
  I32 end{};
  for_each_vector<Isa::kLanes>(count, [&](int64_t first, int64_t lanes) {
    const I32 entries = lane_numbers<I32>() + static_cast<int32_t>(first);
    F32 values = Format::read(mask + first * Format::kBytes, lanes) * std::numbers::log2e_v<float>;
    if (lanes < Isa::kLanes) values = entries < static_cast<int32_t>(count) ? values : splat<F32>(kHidden);
    store(bias + first, values);
    tally += values == kHidden ? I32{} : values == 0 ? splat<I32>(1) : splat<I32>(1 + kBiased);
    from_the_end = values == kHidden ? from_the_end : max(from_the_end, static_cast<int32_t>(count) - entries);
    end = values == kHidden ? end : entries + 1;
  });
  const int32_t all = sum_of_lanes(tally);
  if (all == 0) return {};
  const int32_t first = static_cast<int32_t>(count) - largest_of_lanes(from_the_end);
  const int32_t stop = largest_of_lanes(end);
  return {all % kBiased, first, stop, all == stop - first};
}

}  // namespace
}  // namespace symfuse::detail
