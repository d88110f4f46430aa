#pragma once

// Conversions between float formats, in integer arithmetic. `Float` and `Bits` are `float` and `uint32_t`, or vectors
// of them, so scalar and vector code round alike.

namespace symfuse::detail {

template <class To, class From>
[[gnu::always_inline]] inline To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

/// The bits of `value` rounded to `kDigits` significant bits, nearest even. NaN stays NaN.
template <int kDigits, class Bits, class Float>
[[gnu::always_inline]] inline Bits round_significand(Float value) {
  constexpr unsigned kDropped = 24 - kDigits;
  constexpr unsigned kQuiet = 0x00400000;
  const Bits bits = bits_as<Bits>(value);
  const Bits rounded = bits + ((1U << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1U);
  return (value != value ? bits | kQuiet : rounded) & (~0U << kDropped);  // NOLINT(misc-redundant-expression)
}

/// `half` holds binary16 in its low 16 bits.
template <class Float, class Bits>
[[gnu::always_inline]] inline Float widen_fp16(Bits half) {
  const Bits magnitude = (half & 0x7fffU) << 13;
  const Bits rebiased = magnitude + (112U << 23);
  // A subnormal's digits, placed under an exponent of -14, are 2^-14 too large.
  const Bits subnormal = bits_as<Bits>(bits_as<Float>(rebiased + (1U << 23)) - 0x1p-14F);
  const Bits finite = magnitude < (1U << 23) ? subnormal : rebiased;
  return bits_as<Float>((magnitude >= (31U << 23) ? magnitude | 0x7f800000U : finite) | ((half & 0x8000U) << 16));
}

/// Binary16 in the low 16 bits, rounded to nearest even.
template <class Bits, class Float>
[[gnu::always_inline]] inline Bits narrow_to_fp16(Float value) {
  const Bits bits = bits_as<Bits>(value);
  const Bits magnitude = bits & 0x7fffffffU;
  const Bits normal = (round_significand<11, Bits>(bits_as<Float>(magnitude)) - (112U << 23)) >> 13;
  // The last place of 0.5 is 2^-24, binary16's smallest subnormal, so the addition does the rounding.
  const Bits subnormal = bits_as<Bits>(bits_as<Float>(magnitude) + 0.5F) - (126U << 23);
  const Bits finite = magnitude < (113U << 23) ? subnormal : normal;
  const Bits special = magnitude > 0x7f800000U ? Bits{} + 0x7e00U : Bits{} + 0x7c00U;
  return (magnitude >= (143U << 23) ? special : finite) | ((bits >> 16) & 0x8000U);
}

}  // namespace symfuse::detail
