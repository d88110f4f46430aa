#pragma once

// Reads rows of keys and values, measures them, and packs them into the panels of the dense micro-kernel.
//
// Rows are read two vectors at a time, and a pair is made of the same lane of both. That needs no shuffle, and since
// sums of integers are exact, it does not matter which elements meet first.

#include <type_traits>

#include "kernels/cpu/attention/table.h"
#include "kernels/cpu/row_kernels.h"
#include "kernels/cpu/shuffles.h"

namespace symfuse::detail {
namespace {

// A key and a query are scaled to lengths whose product, with room for rounding, is below 2^31. So no sum of products
// can overflow. Likewise for a value's peak and the sum of a query's weights.
inline constexpr float kMostSteps = 32700;
inline constexpr float kQuerySteps = 2 * kMostSteps;

/// Below this, squares underflow and reciprocals overflow.
inline constexpr float kLeastLength = 1e-17F;
inline constexpr float kLeastPeak = 1e-30F;

template <class V>
struct Two {
  V low;
  V high;
};

template <class Isa>
using TwoVectors = Two<typename Isa::F32>;

// In a row, `read` gives `count` elements from `first` on, which is a multiple of two vectors, and zeros after them.
// They are the `codes` there times the `factor`, which may take in a scale of the caller's.

template <class Isa, class Format>
struct FloatRow {
  SYMFUSE_INLINE static typename Isa::F32 factor(const std::byte* /*row*/, int64_t /*first*/, float scale) {
    return splat<typename Isa::F32>(scale);
  }
  SYMFUSE_INLINE static TwoVectors<Isa> codes(const std::byte* row, int64_t first, int64_t count) {
    return read(row, first, count);
  }

  SYMFUSE_INLINE static TwoVectors<Isa> read(const std::byte* row, int64_t first, int64_t count) {
    const std::byte* const from = row + first * Format::kBytes;
    if (count < 2 * Isa::kLanes) return read_last(from, count);
    return {Format::read(from), Format::read(from + Isa::kLanes * Format::kBytes)};
  }

  [[gnu::noinline]] static TwoVectors<Isa> read_last(const std::byte* from, int64_t count) {
    if (count <= Isa::kLanes) return {Format::read(from, count), typename Isa::F32{}};
    return {Format::read(from), Format::read(from + Isa::kLanes * Format::kBytes, count - Isa::kLanes)};
  }
};

/// GGUF's blocks of 32: an fp16 scale and the codes. Codes of 4 bits are the low halves of 16 bytes, and then the high.
template <class Isa, int kBits>
struct BlockRow {
  using F32 = typename Isa::F32;
  static constexpr int kCodeBytes = 4 * kBits;

  SYMFUSE_INLINE static const std::byte* block(const std::byte* row, int64_t first) {
    return row + (first >> 5) * (2 + kCodeBytes);
  }

  SYMFUSE_INLINE static F32 factor(const std::byte* row, int64_t first, float scale) {
    return Isa::from_fp16(splat<typename Isa::U16>(load<std::uint16_t>(block(row, first)))) * scale;
  }

  SYMFUSE_INLINE static F32 vector(const std::byte* block, std::uint64_t first) {
    const auto bytes = Isa::from_int8(load<typename Isa::I8>(block + 2 + first % kCodeBytes));
    return __builtin_convertvector(kBits == 8 ? bytes : (bytes >> (first / 16 * 4) & 15) - 8, F32);
  }

  SYMFUSE_INLINE static TwoVectors<Isa> codes(const std::byte* row, int64_t first, int64_t /*count*/) {
    const int64_t within = first & (32 - 2 * Isa::kLanes);
    return {vector(block(row, first), within), vector(block(row, first), within + Isa::kLanes)};
  }

  SYMFUSE_INLINE static TwoVectors<Isa> read(const std::byte* row, int64_t first, int64_t count) {
    const auto [low, high] = codes(row, first, count);
    return {low * factor(row, first, 1), high * factor(row, first, 1)};
  }
};

template <class Isa, class Row, class Visit>
SYMFUSE_INLINE void for_each_two(const std::byte* row, int64_t size, Visit visit) {
  for_each_vector<2 * Isa::kLanes>(
      size, [&](int64_t first, int64_t count)
                __attribute__((always_inline)) { visit(first, count, Row::read(row, first, count)); });
}

template <class Isa, class Row>
void widen_row(float* out, const std::byte* row, int64_t size) {
  for_each_two<Isa, Row>(row, size, [&](int64_t first, int64_t count, const TwoVectors<Isa>& two) {
    std::memcpy(out + first, &two, count * sizeof(float));
  });
}

template <int kHalves>
constexpr int even_then_odd(int half) {
  return half + half % 2 * kHalves;
}

/// Each lane of `low` and `high`, times its scale and rounded, as the halves of a word.
template <class Isa, class F32>
SYMFUSE_INLINE typename Isa::U32 pair_up(F32 low, F32 low_scale, F32 high, F32 high_scale) {
  using U32 = typename Isa::U32;
  const F32 rounder = splat<F32>(0x1.8p23F);  // Adding it leaves the nearest integer in the low bits.
  return shuffle<std::uint16_t, even_then_odd<2 * Isa::kLanes>>(
      bits_as<U32>(Isa::multiply_add(low, low_scale, rounder)),
      bits_as<U32>(Isa::multiply_add(high, high_scale, rounder)) << 16);
}

/// Keeps the compiler from moving what it derives from `pointer` out of a loop: that would not fit the registers.
template <class T>
SYMFUSE_INLINE const T* opaque(const T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

/// Lane i of the result combines the lanes of vector i. It takes the stages of `transpose`, on ever fewer vectors.
template <int kLanes, int kStage = kLanes / 2, class V, class Combine>
SYMFUSE_INLINE V fold_each(V (&square)[kLanes], Combine combine) {
  SYMFUSE_UNROLL for (int i = 0; i < kStage; ++i) {
    square[i] = combine(exchanged<kStage, 0>(square[i], square[i + kStage]),
                        exchanged<kStage, 1>(square[i], square[i + kStage]));
  }
  if constexpr (kStage > 1) fold_each<kLanes, kStage / 2>(square, combine);
  return square[0];
}

/// Each row is folded into a vector that starts as zeros, and then that vector's lanes are combined. `fold_each` and
/// `fold_lanes` do so in the same order.
template <class Isa, class Row, class V, class Fold, class Combine, class Finish>
SYMFUSE_INLINE void measure_rows(float* out, const std::byte* const* rows, int64_t count, int64_t size, Fold fold,
                                 Combine combine, Finish finish) {
  const auto fold_rows = [&]<std::size_t kRows>(V(&folded)[kRows], int64_t first) __attribute__((always_inline)) {
    for_each_vector<2 * Isa::kLanes>(
        size, [&](int64_t element, int64_t elements) __attribute__((always_inline)) {
          const std::byte* const* const own = opaque(rows + first);
          SYMFUSE_UNROLL for (std::size_t i = 0; i < kRows; ++i) {
            const auto [low, high] = Row::read(own[i], element, elements);
            folded[i] = fold(fold(folded[i], low), high);
          }
        });
  };
  int64_t done = 0;
  for (; done + Isa::kLanes <= count; done += Isa::kLanes) {
    V square[Isa::kLanes] = {};
    fold_rows(square, done);
    const V all = fold_each(square, combine);
    for (int i = 0; i < Isa::kLanes; ++i) out[done + i] = finish(all[i]);
  }
  for (; done < count; ++done) {
    V one[1] = {};
    fold_rows(one, done);
    out[done] = finish(fold_lanes<decltype(+V{}[0])>(one[0], combine));
  }
}

template <class Isa, class Row>
void measure_lengths(float* out, const std::byte* const* rows, int64_t count, int64_t size) {
  using F32 = typename Isa::F32;
  measure_rows<Isa, Row, F32>(
      out, rows, count, size, [](F32 sum, F32 more) { return Isa::multiply_add(more, more, sum); },
      [](auto a, auto b) { return a + b; }, [](float sum) { return max(kLeastLength, __builtin_sqrtf(sum)); });
}

/// Magnitudes order like their bits, with infinity and NaN on top.
template <class Isa, class Row>
void measure_peaks(float* out, const std::byte* const* rows, int64_t count, int64_t size) {
  using I32 = typename Isa::I32;
  measure_rows<Isa, Row, I32>(
      out, rows, count, size,
      [](I32 peak, typename Isa::F32 more) { return max(peak, bits_as<I32>(more) & 0x7fffffff); },
      [](auto a, auto b) { return max(a, b); },
      [](int32_t bits) { return bits >= 0x7f800000 ? __builtin_nanf("") : max(kLeastPeak, bits_as<float>(bits)); });
}

/// Where the vector from `column` on belongs, in panels of `steps` steps.
template <class Isa>
SYMFUSE_INLINE std::byte* in_panels(std::byte* panels, std::uint64_t steps, std::uint64_t step, std::uint64_t column) {
  constexpr std::uint64_t kColumns = Isa::kPanelVectors * Isa::kLanes;
  return panels + 4 * ((column / kColumns * steps + step) * kColumns + column % kColumns);
}

/// The scales that take some measures to `kMostSteps`.
template <int kCount>
struct Scales {
  explicit Scales(const float* measures) {
    for (int i = 0; i < kCount; ++i) of[i] = kMostSteps / measures[i];
  }

  float of[kCount];
};

// A step is a word of each column: one float, or a pair. `kPerStep` says which.

/// Reads as many keys as there are lanes, and visits squares of steps in which each key has a lane.
template <class Isa, class Row, int kPerStep, class Visit>
SYMFUSE_INLINE void read_keys(const std::byte* const* rows, const float* scales, int64_t size, Visit visit) {
  constexpr int kLanes = Isa::kLanes;
  for_each_vector<2 * kLanes>(
      size, [&](int64_t element, int64_t count) __attribute__((always_inline)) {
        SYMFUSE_UNROLL for (int half = 0; half < 2 / kPerStep; ++half) {
          const std::byte* const* const keys = opaque(rows);
          const float* const own_scales = opaque(scales);
          std::conditional_t<kPerStep == 2, typename Isa::U32, typename Isa::F32> square[kLanes];
          SYMFUSE_UNROLL for (int i = 0; i < kLanes; ++i) {
            if constexpr (kPerStep == 2) {
              const auto [low, high] = Row::codes(keys[i], element, count);
              const auto factor = Row::factor(keys[i], element, own_scales[i]);
              square[i] = pair_up<Isa>(low, factor, high, factor);
            } else {
              const auto [low, high] = Row::read(keys[i], element, count);
              square[i] = half == 0 ? low : high;
            }
          }
          transpose(square);
          visit(static_cast<std::uint64_t>(element) / kPerStep + half * std::uint64_t{kLanes}, square);
        }
      });
}

/// Two vectors of elements of a step. The two values of a pair lie a vector apart, as their weights do.
template <class Isa, class Row, int kPerStep>
SYMFUSE_INLINE auto read_values(const std::byte* const* rows, const float* scales, int64_t step, int64_t element,
                                int64_t count) {
  if constexpr (kPerStep == 1) {
    return Row::read(rows[step], element, count);
  } else {
    const int64_t one = step + (step & -Isa::kLanes);
    const int64_t other = one + Isa::kLanes;
    const TwoVectors<Isa> codes[] = {Row::codes(rows[one], element, count), Row::codes(rows[other], element, count)};
    const auto factor = Row::factor(rows[one], element, scales[one]);
    const auto other_factor = Row::factor(rows[other], element, scales[other]);
    return Two<typename Isa::U32>{pair_up<Isa>(codes[0].low, factor, codes[1].low, other_factor),
                                  pair_up<Isa>(codes[0].high, factor, codes[1].high, other_factor)};
  }
}

/// A key is a column of its panel.
template <class Isa, class Row, int kPerStep>
void pack_keys(std::byte* panels, const std::byte* const* rows, const float* lengths, int64_t first, int64_t size) {
  constexpr int64_t kLanes = Isa::kLanes;
  const int64_t steps = ((size + 2 * kLanes - 1) & -(2 * kLanes)) / kPerStep;
  for (int64_t key = first; key < first + kPackStep; key += kLanes) {
    const Scales<kLanes> scales(lengths + key);
    const auto store_steps = [&](int64_t first_step, const auto& square) __attribute__((always_inline)) {
      std::byte* const to = in_panels<Isa>(panels, steps, first_step, key);
      SYMFUSE_UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * Isa::kPanelVectors * sizeof square[i], square[i]);
    };
    read_keys<Isa, Row, kPerStep>(rows + key, scales.of, size, store_steps);
  }
}

/// A value is a step of each panel, or in pairs half of one.
template <class Isa, class Row, int kPerStep>
void pack_values(std::byte* panels, const std::byte* const* rows, const float* peaks, int64_t first, int64_t size) {
  const Scales<kPackStep> scales(peaks + first);
  for (int64_t step = 0; step < kPackStep / kPerStep; ++step) {
    std::byte* const start = in_panels<Isa>(panels, 0, first / kPerStep + step, 0);
    for_each_vector<2 * Isa::kLanes>(
        size, [&](int64_t element, int64_t count) __attribute__((always_inline)) {
          std::byte* const to = in_panels<Isa>(start, kChunk / kPerStep, 0, element);
          const auto two = read_values<Isa, Row, kPerStep>(rows + first, scales.of, step, element, count);
          store(to, two.low);
          store(to + sizeof two.low, two.high);
        });
  }
}

template <class Isa>
void pack_query(Query& query, std::byte* pairs, float* floats, int64_t size, float factor) {
  using Row = FloatRow<Isa, Fp32<Isa>>;
  const auto* const row = reinterpret_cast<const std::byte*>(floats);
  for (int64_t i = 0; i < size; i += Isa::kLanes) store(floats + i, load<typename Isa::F32>(floats + i) * factor);
  float peak = 0;
  measure_lengths<Isa, Row>(&query.length, &row, 1, size);
  measure_peaks<Isa, Row>(&peak, &row, 1, size);
  const auto scale = splat<typename Isa::F32>(min(kQuerySteps / query.length, kMostSteps / peak));
  query.step = 1 / (scale[0] * kMostSteps);
  for_each_two<Isa, Row>(row, size, [&](int64_t first, int64_t /*count*/, const TwoVectors<Isa>& two) {
    store(pairs + 2 * first, pair_up<Isa>(two.low, scale, two.high, scale));
  });
}

}  // namespace
}  // namespace symfuse::detail
