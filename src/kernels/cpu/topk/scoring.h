#pragma once

#include <numbers>

// The scoring functions of a gate. None uses a fused multiply-add, so all instruction sets give the same bits.

#include "kernels/cpu/simd.h"

namespace symfuse::detail {
namespace {

/// exp(x) for x <= 0, and 0 where that is about to be subnormal.
template <class Isa>
SYMFUSE_INLINE typename Isa::F32 exp_of_negative(typename Isa::F32 x) {
  using F32 = typename Isa::F32;
  constexpr float kRounder = 0x1.8p23F;
  // ln(2) in two parts, the first short enough that its product with n is exact.
  // NOLINTNEXTLINE(modernize-use-std-numbers): its low bits are zero, so that products are exact.
  constexpr float kLn2High = 0x1.62e4p-1F;
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  // exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where the series up to r^7 is within 1e-8.
  const F32 rounded = x * std::numbers::log2e_v<float> + kRounder;
  const F32 n = rounded - kRounder;
  const F32 r = x - n * kLn2High - n * kLn2Low;
  const F32 tail = ((r * (1.F / 5040) + 1.F / 720) * r + 1.F / 120) * r + 1.F / 24;
  const F32 series = (((tail * r + 1.F / 6) * r + 0.5F) * r + 1) * r + 1;
  const F32 two_to_n = bits_as<F32>((bits_as<typename Isa::U32>(rounded) + 127) << 23);
  return x < -87.F ? F32{} : series * two_to_n;
}

template <class Isa, class Function>
SYMFUSE_INLINE void transform(float* row, int count, Function function) {
  for_each_vector<Isa::kLanes>(count, [=](int64_t i, int64_t lanes) {
    Fp32<Isa>::write(row + i, function(Fp32<Isa>::read(row + i, lanes)), lanes);
  });
}

/// Folds a row in 8 chains whatever the width of a vector, which fixes the order of the operations.
template <class Isa, class Function>
SYMFUSE_INLINE float fold(const float* row, int count, float start, Function function) {
  constexpr int kChains = 8;
  constexpr int kLanes = Isa::kLanes < kChains ? Isa::kLanes : kChains;
  constexpr int kVectors = kChains / kLanes;
  using F32 = Vector<float, kLanes>;
  F32 chains[kVectors];
  for (F32& chain : chains) chain = splat<F32>(start);
  int i = 0;
  for (; i + kChains <= count; i += kChains) {
    SYMFUSE_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      chains[v] = function(chains[v], load<F32>(row + i + v * kLanes));
    }
  }
  float result = start;
  for (int chain = 0; chain < kChains; ++chain) result = function(result, chains[chain / kLanes][chain % kLanes]);
  for (; i < count; ++i) result = function(result, row[i]);
  return result;
}

template <class Isa>
void softmax(float* row, int count) {
  const float largest = fold<Isa>(row, count, -__builtin_inff(), [](auto a, auto b) { return max(b, a); });
  transform<Isa>(row, count, [=](auto x) { return exp_of_negative<Isa>(x - largest); });
  const float sum = fold<Isa>(row, count, 0, [](auto a, auto b) { return a + b; });
  transform<Isa>(row, count, [=](auto x) { return x / sum; });
}

template <class Isa>
void sigmoid(float* row, int count) {
  using F32 = typename Isa::F32;
  transform<Isa>(row, count, [](F32 x) {
    const F32 decay = exp_of_negative<Isa>(min(x, -x));
    return (x < 0 ? decay : splat<F32>(1.F)) / (1 + decay);
  });
}

}  // namespace
}  // namespace symfuse::detail
