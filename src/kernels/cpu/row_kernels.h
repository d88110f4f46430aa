#pragma once

// The element-wise steps around a GEMM, written once for all instruction sets. None uses a fused multiply-add, so all
// instruction sets give the same bits.

#include "kernels/cpu/simd.h"

namespace symfuse::detail {
namespace {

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
  std::int32_t bits = 0;
  for (int lane = 0; lane < Isa::kLanes; ++lane) bits = max<std::int32_t>(bits, largest[lane]);
  return bits_as<float>(bits);
}

template <class Isa, class Format>
float quantize(std::int8_t* out, const std::byte* in, int64_t count) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer, ties to even, in the low bits.
  const float step = largest_magnitude<Isa, Format>(in, count) / 127;
  const float scale = step == 0 ? 1 : step;
  for_each_vector<Isa::kLanes>(count, [=](int64_t i, int64_t lanes) {
    // A true division: the reciprocal rounds differently. The clamp catches NaN, and the error of a subnormal scale.
    const F32 scaled =
        min(max(Format::read(in + i * Format::kBytes, lanes) / scale, splat<F32>(-127.F)), splat<F32>(127.F));
    const auto bytes = Isa::to_int8(bits_as<I32>(scaled + kRounder) - bits_as<std::int32_t>(kRounder));
    std::memcpy(out + i, &bytes, lanes);
  });
  return scale;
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

/// gate * up / (1 + exp(-gate)), in fp64, so that the fp32 result is correctly rounded all but once in millions.
/// Quantizing it magnifies a last-place error to a whole int8 step, and the GEMMs around it cost a hundred times more.
template <class Isa>
SYMFUSE_INLINE typename Isa::F32 silu_times(typename Isa::F32 gate, typename Isa::F32 up) {
  using F32 = typename Isa::F32;
  using F64 = Vector<double, Isa::kLanes>;
  using U64 = Vector<std::uint64_t, Isa::kLanes>;
  constexpr double kRounder = 0x1.8p52;
  const F64 x = __builtin_convertvector(min(max(-gate, splat<F32>(-700.F)), splat<F32>(700.F)), F64);
  // exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where the [5/5] Pade approximant (even + odd) / (even - odd) of exp(r)
  // is within 1e-15. Its division merges with the sigmoid's.
  const F64 rounded = x * 1.4426950408889634 + kRounder;
  const F64 r = x - (rounded - kRounder) * 0.6931471805599453;
  const F64 two_to_n = __builtin_bit_cast(F64, (__builtin_bit_cast(U64, rounded) + 1023) << 52);
  const F64 square = r * r;
  const F64 even = (square * 30 + 3360) * square + 30240;
  const F64 odd = ((square + 420) * square + 15120) * r;
  const F64 sigmoid = (even - odd) / (even - odd + two_to_n * (even + odd));
  return __builtin_convertvector(__builtin_convertvector(gate, F64) * sigmoid * __builtin_convertvector(up, F64), F32);
}

template <class Isa>
void swiglu(float* row, int64_t count) {
  using F32 = typename Isa::F32;
  constexpr int64_t kHalf = Isa::kPanelVectors * Isa::kLanes / 2;
  for (int64_t panel = 0; panel < count; panel += 2 * kHalf) {
    for (int64_t i = 0; i < kHalf; i += Isa::kLanes) {
      store(row + panel / 2 + i, silu_times<Isa>(load<F32>(row + panel + i), load<F32>(row + panel + kHalf + i)));
    }
  }
}

template <class Isa, class Format>
void weighted_sum(std::byte* out, const std::byte* const* rows, const float* weights, int64_t terms, int64_t count) {
  for_each_vector<Isa::kLanes>(count, [=](int64_t i, int64_t lanes) {
    typename Isa::F32 sum{};
    for (int64_t term = 0; term < terms; ++term)
      sum += weights[term] * Format::read(rows[term] + i * Format::kBytes, lanes);
    Format::write(out + i * Format::kBytes, sum, lanes);
  });
}

}  // namespace
}  // namespace symfuse::detail
