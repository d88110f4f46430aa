#pragma once

// The element-wise steps around a GEMM, written once for all instruction sets. None uses a fused multiply-add, so all
// instruction sets give the same bits.

#include "kernels/cpu/coded_table.h"
#include "kernels/cpu/simd.h"

namespace symfuse::detail {
namespace {

inline constexpr auto kAdd = [](auto a, auto b) { return a + b; };

template <class Isa, class Format>
void widen(float* out, const std::byte* in, int64_t count) {
  for_each_vector<Isa::kLanes>(count, [=](int64_t i, int64_t lanes) {
    Fp32<Isa>::write(out + i, Format::read(in + i * Format::kBytes, lanes), lanes);
  });
}

template <class Isa, class Format>
void narrow(std::byte* out, const float* in, int64_t count) {
  for_each_vector<Isa::kLanes>(count, [=](int64_t i, int64_t lanes) {
    Format::write(out + i * Format::kBytes, Fp32<Isa>::read(in + i, lanes), lanes);
  });
}

/// max |in|. Magnitudes order like their bits, with NaN on top, so an integer maximum never loses a NaN.
template <class Isa, class Format>
float largest_magnitude(const std::byte* in, int64_t count) {
  using I32 = typename Isa::I32;
  I32 largest{};
  for_each_vector<Isa::kLanes>(count, [&](int64_t i, int64_t lanes) {
    largest = max(largest, bits_as<I32>(Format::read(in + i * Format::kBytes, lanes)) & 0x7fffffff);
  });
  return bits_as<float>(largest_of_lanes(largest));
}

/// The scale that takes `largest` to 127.
SYMFUSE_INLINE float int8_scale(float largest) {
  const float step = largest / 127;
  return step == 0 ? 1 : step;
}

/// values / scale, rounded to nearest even.
template <class Isa>
SYMFUSE_INLINE typename Isa::I32 in_steps_of(float scale, typename Isa::F32 values) {
  using F32 = typename Isa::F32;
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer, ties to even, in the low bits.
  // A true division: the reciprocal rounds differently. The clamp catches NaN, and the error of a subnormal scale.
  const F32 scaled = min(max(values / scale, splat<F32>(-127.F)), splat<F32>(127.F));
  return bits_as<typename Isa::I32>(scaled + kRounder) - bits_as<std::int32_t>(kRounder);
}

template <class Isa, class Format>
float quantize(std::int8_t* out, const std::byte* in, int64_t count) {
  const float scale = int8_scale(largest_magnitude<Isa, Format>(in, count));
  for_each_vector<Isa::kLanes>(count, [=](int64_t i, int64_t lanes) {
    const auto bytes = Isa::to_int8(in_steps_of<Isa>(scale, Format::read(in + i * Format::kBytes, lanes)));
    std::memcpy(out + i, &bytes, lanes);
  });
  return scale;
}

/// Up to a stage of them. Each of the two loops is a long chain of latencies, and apart, several blocks' chains
/// overlap.
template <class Isa, class Format>
SYMFUSE_INLINE void quantize_whole_blocks(Int8Block* out, const std::byte* in, int64_t blocks) {
  using I32 = typename Isa::I32;
  constexpr int kVectors = kBlockInputs / Isa::kLanes;
  const auto read = [=](int64_t block, int v) {
    return Format::read(in + (block * kVectors + v) * Isa::kLanes * Format::kBytes);
  };
  for (int64_t block = 0; block < blocks; ++block) {
    I32 largest{};
    SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) largest = max(largest, bits_as<I32>(read(block, v)) & 0x7fffffff);
    out[block].scale = int8_scale(bits_as<float>(largest_of_lanes(largest)));
  }
  for (int64_t block = 0; block < blocks; ++block) {
    const float scale = out[block].scale;
    I32 sums[2] = {};
    SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const I32 steps = in_steps_of<Isa>(scale, read(block, v));
      store(out[block].values + v * Isa::kLanes, Isa::to_int8(steps));
      sums[2 * v / kVectors] += steps;
    }
    const auto first = fold_to_four<std::int32_t>(sums[0], kAdd);
    const auto second = fold_to_four<std::int32_t>(sums[1], kAdd);
    const auto pairs =
        __builtin_shufflevector(first, second, 0, 2, 4, 6) + __builtin_shufflevector(first, second, 1, 3, 5, 7);
    store(out[block].halves, __builtin_convertvector(pairs, Vector<std::int16_t, 4>));
  }
}

template <class Isa, class Format>
void quantize_blocks(std::byte* out, const std::byte* in, int64_t count) {
  constexpr int64_t kBlockBytes = kBlockInputs * Format::kBytes;
  auto* const blocks = reinterpret_cast<Int8Block*>(out);
  const int64_t whole = count / kBlockInputs;
  for_each_vector<kStageInputs / kBlockInputs>(whole, [=](int64_t first, int64_t some) {
    quantize_whole_blocks<Isa, Format>(blocks + first, in + first * kBlockBytes, some);
  });
  if (count % kBlockInputs == 0) return;
  std::byte last[kBlockBytes] = {};
  std::memcpy(last, in + whole * kBlockBytes, count % kBlockInputs * Format::kBytes);
  quantize_whole_blocks<Isa, Format>(blocks + whole, last, 1);
}

template <class Isa, bool kRound11>
void dequantize(std::byte* sums, const float* column_scales, float row_scale, int64_t count) {
  using F32 = typename Isa::F32;
  for (int64_t i = 0; i < count; i += Isa::kLanes) {
    F32 value = __builtin_convertvector(load<typename Isa::I32>(sums + 4 * i), F32) * load<F32>(column_scales + i);
    if constexpr (kRound11) value = bits_as<F32>(round_significand<11, typename Isa::U32>(value));
    store(sums + 4 * i, value * row_scale);
  }
}

template <class Isa>
void scale_and_shift(float* row, const float* scales, float factor, const float* bias, int64_t count) {
  using F32 = typename Isa::F32;
  for (int64_t i = 0; i < count; i += Isa::kLanes) {
    F32 value = load<F32>(row + i);
    if (scales != nullptr) value *= load<F32>(scales + i);
    value *= factor;
    if (bias != nullptr) value += load<F32>(bias + i);
    store(row + i, value);
  }
}

template <class Isa, class From, class To>
void weighted_sum(std::byte* out, const std::byte* const* rows, const float* weights, int64_t terms, int64_t count) {
  for_each_vector<Isa::kLanes>(count, [=](int64_t i, int64_t lanes) {
    typename Isa::F32 sum{};
    for (int64_t term = 0; term < terms; ++term)
      sum += weights[term] * From::read(rows[term] + i * From::kBytes, lanes);
    To::write(out + i * To::kBytes, sum, lanes);
  });
}

}  // namespace
}  // namespace symfuse::detail
