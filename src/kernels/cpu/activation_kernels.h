#pragma once

#include <numbers>

// The experts' activations. Those with an exponential work in fp64, so that the fp32 result is correctly rounded all
// but once in thousands: quantizing it magnifies a last-place error to a whole int8 step, and the GEMMs around it cost
// a hundred times more. All instruction sets give the same bits.

#include "kernels/cpu/simd.h"
#include "symfuse/moe.h"

namespace symfuse::detail {
namespace {

template <class Isa>
struct Gates {
  using F32 = typename Isa::F32;
  using F64 = Vector<double, Isa::kLanes>;

  struct Fraction {
    F64 above;
    F64 below;
  };

  SYMFUSE_INLINE static F64 wide(F32 value) { return __builtin_convertvector(value, F64); }
  SYMFUSE_INLINE static F32 narrow(F64 value) { return __builtin_convertvector(value, F32); }

  // NaN passes through these.
  SYMFUSE_INLINE static F32 at_most(float bound, F32 value) { return min(splat<F32>(bound), value); }
  SYMFUSE_INLINE static F32 at_least(float bound, F32 value) { return max(splat<F32>(bound), value); }
  SYMFUSE_INLINE static F32 within(float bound, F32 value) { return at_least(-bound, at_most(bound, value)); }

  /// For |x| <= 700. exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where the [5/5] Pade approximant of exp(r) is within
  /// 1e-15. Its division merges with the caller's.
  SYMFUSE_INLINE static Fraction exp(F64 x) {
    using U64 = Vector<std::uint64_t, Isa::kLanes>;
    constexpr double kRounder = 0x1.8p52;
    const F64 rounded = x * std::numbers::log2e + kRounder;
    const F64 r = x - (rounded - kRounder) * std::numbers::ln2;
    const F64 two_to_n = __builtin_bit_cast(F64, (__builtin_bit_cast(U64, rounded) + 1023) << 52);
    const F64 square = r * r;
    const F64 even = (square * 30 + 3360) * square + 30240;
    const F64 odd = ((square + 420) * square + 15120) * r;
    return {two_to_n * (even + odd), even - odd};
  }

  /// For |x| <= 700. Above 698 the sum overflows, and the result is 0 where it would be 1e-303.
  SYMFUSE_INLINE static F64 sigmoid(F64 x) {
    const Fraction decay = exp(-x);
    return decay.below / (decay.below + decay.above);
  }

  /// The normal distribution below -x, for x from 0 to 14.5: exp(-x^2 / 2) t p(t), where t = 4 / (4 + x). The
  /// polynomial is a least-squares fit at Chebyshev points, with a relative error of 2.2e-10.
  SYMFUSE_INLINE static F64 normal_tail(F64 x) {
    constexpr double kFit[] = {-0.008279735697493, 0.04213076204834, -0.06884420099205, 0.01579254801434,
                               0.04315595241719,   -0.0278849460155, 0.07699415752811,  0.04995018422945,
                               0.08452673861074,   0.09293716075768, 0.09978793038337,  0.09973344860658};
    const F64 t = 4 / (4 + x);
    F64 product{};
    SYMFUSE_UNROLL for (const double coefficient : kFit) product = (product + coefficient) * t;
    const Fraction density = exp(x * x * -0.5);
    return product * density.above / density.below;
  }

  template <Activation kKind>
  SYMFUSE_INLINE static F32 apply(F32 gate, F32 up, float alpha) {
    if constexpr (kKind == Activation::kSilu) return narrow(wide(gate) * sigmoid(wide(within(700, gate))) * wide(up));
    if constexpr (kKind == Activation::kGelu) {
      const F64 tail = normal_tail(wide(at_most(14.5F, max(gate, -gate))));
      const F64 positive = wide(gate > 0 ? splat<F32>(1.F) : F32{});
      return narrow(wide(at_least(-14.5F, gate)) * (positive + (1 - 2 * positive) * tail) * wide(up));
    }
    if constexpr (kKind == Activation::kGeluTanh) {
      constexpr double kSlope = 1.5957691216057308;  // 2 sqrt(2 / pi), as (1 + tanh(y)) / 2 is sigmoid(2 y).
      const F64 x = wide(within(20, gate));
      return narrow(wide(gate) * sigmoid(kSlope * (x + 0.044715 * x * x * x)) * wide(up));
    }
    if constexpr (kKind == Activation::kRelu) return at_least(0, gate) * up;
    if constexpr (kKind == Activation::kGptOss)
      return narrow(wide(gate) * sigmoid(wide(within(690 / alpha, gate)) * double{alpha}) * (wide(up) + 1));
    if constexpr (kKind == Activation::kReluSquared) return at_least(0, up) * at_least(0, up);
  }

  template <Activation kKind>
  static void activate(const float* gate, float* up, const GateOptions& options, int64_t count) {
    const auto [limit, alpha] = options;
    for (int64_t i = 0; i < count; i += Isa::kLanes)
      store(up + i, apply<kKind>(at_most(limit, load<F32>(gate + i)), within(limit, load<F32>(up + i)), alpha));
  }
};

template <class Isa>
constexpr Activations activations() {
  using enum Activation;
  return {{Gates<Isa>::template activate<kSilu>, Gates<Isa>::template activate<kGelu>,
           Gates<Isa>::template activate<kGeluTanh>, Gates<Isa>::template activate<kRelu>,
           Gates<Isa>::template activate<kGptOss>, Gates<Isa>::template activate<kReluSquared>}};
}

}  // namespace
}  // namespace symfuse::detail
