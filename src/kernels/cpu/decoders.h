#pragma once

// From the packed codes and factors of coded_table.h to vectors, one lane for each column.

#include "kernels/cpu/simd.h"

namespace symfuse::detail {
namespace {

/// Moves bits from position `from` to position `to` of each lane.
template <class U32>
SYMFUSE_INLINE U32 shifted(U32 lanes, int from, int to) {
  return from > to ? lanes >> (from - to) : lanes << (to - from);
}

/// Byte `index` of each lane, with its sign.
template <class Isa>
SYMFUSE_INLINE typename Isa::F32 signed_byte(typename Isa::U32 lanes, int index) {
  return __builtin_convertvector(bits_as<typename Isa::I32>(lanes << (24 - 8 * index)) >> 24, typename Isa::F32);
}

template <class Isa>
SYMFUSE_INLINE typename Isa::U32 load_line(const std::byte* lines, int line, int vector) {
  return load<typename Isa::U32>(lines + (line * Isa::kPanelVectors + vector) * 4 * Isa::kLanes);
}

/// A decoder gives the codes of a block, whose values are `kUnit` times `floats`, or times `bytes` - `kMiddle`.
template <class Isa, Codes kCodes>
struct Decoder {
  using U32 = typename Isa::U32;
  static constexpr int kBits = kBitsOfCodes[static_cast<int>(kCodes)];
  static constexpr int kBlockBytes = kBits * Isa::kPanelVectors * sizeof(U32);
  static constexpr int kMiddle = kCodes == Codes::kE2m1 ? 16 : kCodes == Codes::kIq4 ? 128 : 1 << (kBits - 1);
  static constexpr float kUnit = kCodes == Codes::kE2m1 ? 0.5F : 1;

  template <int kPlaneBits>
  SYMFUSE_INLINE static U32 plane(const std::byte* block, int step, int vector) {
    if constexpr ((kBits & kPlaneBits) == 0) return U32{};
    constexpr int kBelow = kBits & -2 * kPlaneBits;  // The bits of the wider planes, and so their lines.
    constexpr std::uint32_t kMask = (((1U << kPlaneBits) - 1) << kBelow) * 0x01010101U;
    return shifted(load_line<Isa>(block, kBelow + step * kPlaneBits / 8, vector), step * kPlaneBits % 8, kBelow) &
           kMask;
  }

  SYMFUSE_INLINE static U32 bytes(const std::byte* block, int step, int vector) {
    const U32 codes = plane<8>(block, step, vector) | plane<4>(block, step, vector) | plane<2>(block, step, vector) |
                      plane<1>(block, step, vector);
    if constexpr (kCodes == Codes::kE2m1) return Isa::look_up(load<Table>(kDoubledE2m1) + std::uint8_t{kMiddle}, codes);
    if constexpr (kCodes == Codes::kIq4) return Isa::look_up(load<Table>(kIq4Values) + std::uint8_t{kMiddle}, codes);
    return codes;
  }

  SYMFUSE_INLINE static U32 signed_bytes(const std::byte* block, int step, int vector) {
    if constexpr (kCodes == Codes::kE2m1) return Isa::look_up(load<Table>(kDoubledE2m1), plane<4>(block, step, vector));
    if constexpr (kCodes == Codes::kIq4) return Isa::look_up(load<Table>(kIq4Values), plane<4>(block, step, vector));
    return bits_as<U32>(bits_as<typename Isa::Bytes>(bytes(block, step, vector)) - std::uint8_t{kMiddle});
  }

  SYMFUSE_INLINE static typename Isa::F32 floats(const std::byte* block, int step, int part, int vector) {
    return signed_byte<Isa>(signed_bytes(block, step, vector), part);
  }
};

/// With a zero above its exponent, e4m3 is the top of an fp16 that is 256 times smaller, subnormal or not.
template <class Isa>
struct Decoder<Isa, Codes::kE4m3> {
  static constexpr int kBlockBytes = 8 * Isa::kPanelVectors * sizeof(typename Isa::U32);
  static constexpr int kMiddle = 0;
  static constexpr float kUnit = 256;

  SYMFUSE_INLINE static typename Isa::F32 floats(const std::byte* block, int step, int part, int vector) {
    using I16 = Vector<std::int16_t, 2 * Isa::kLanes>;
    using U16 = Vector<std::uint16_t, 2 * Isa::kLanes>;
    const auto pairs = bits_as<U16>(load_line<Isa>(block, step, (part / 2 * Isa::kPanelVectors + vector) / 2));
    const U16 halves = bits_as<U16>(bits_as<I16>(part % 2 == 0 ? pairs << 8 : pairs) >> 1) & 0xbf80;
    return Isa::from_fp16(half_of<typename Isa::U16>(halves, vector % 2));
  }
};

/// One vector of the factors of `group`, without the shared one.
template <class Isa, Factor kType>
SYMFUSE_INLINE typename Isa::F32 own_factor(const std::byte* stored, int group, int vector) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  const auto field = [&](int bits) {
    const int per_line = 32 / bits;
    return bits_as<I32>(load_line<Isa>(stored, group / per_line, vector) >> (group % per_line * bits)) &
           ((1 << bits) - 1);
  };
  const int element = (group * Isa::kPanelVectors + vector) * Isa::kLanes;
  if constexpr (kType == Factor::kFp32) return Fp32<Isa>::read(stored + 4 * element);
  if constexpr (kType == Factor::kFp16) return Fp16<Isa>::read(stored + 2 * element);
  if constexpr (kType == Factor::kBf16) return Bf16<Isa>::read(stored + 2 * element);
  if constexpr (kType == Factor::kScaledBytes)
    return signed_byte<Isa>(load_line<Isa>(stored, group / 4, vector), group % 4);
  if constexpr (kType == Factor::kScaledNibbles) return __builtin_convertvector(field(4), F32);
  if constexpr (kType == Factor::kZeroPoints) return __builtin_convertvector(field(8), F32);
  if constexpr (kType == Factor::kE8m0) {
    const I32 exponent = field(8);  // 0 stands for a subnormal, and one past infinity is NaN.
    return bits_as<F32>(max(exponent << 23, splat<I32>(1 << 22)) - (exponent == 255));
  }
  if constexpr (kType == Factor::kE4m3) {
    const I32 magnitude = field(8) & 127;
    const I32 subnormal = bits_as<I32>(__builtin_convertvector(magnitude, F32) * 0x1p-9F);
    const I32 finite = magnitude < 8 ? subnormal : (magnitude + (120 << 3)) << 20;
    return bits_as<F32>(finite | (magnitude == 127) | (field(8) & 128) << 24);
  }
}

enum class Role { kScale, kOffset };

template <class Isa, Factor kType, Role kRole>
void decode_factors(float* __restrict out, const FactorArgs& args) {
  using F32 = typename Isa::F32;
  constexpr int kColumns = Isa::kPanelVectors * Isa::kLanes;
  constexpr bool kShares = kType == Factor::kScaledBytes || kType == Factor::kScaledNibbles;
  const auto [stored, groups, copies, middle, scales] = args;
  F32 shared[Isa::kPanelVectors] = {};
  SYMFUSE_UNROLL for (int v = 0; kShares && v < Isa::kPanelVectors; ++v) shared[v] =
      own_factor<Isa, Factor::kFp16>(stored, 0, v);
  SYMFUSE_UNROLL for (int group = 0; group < kStageFactors; ++group) {
    if (group == groups) break;
    SYMFUSE_UNROLL for (int v = 0; v < Isa::kPanelVectors; ++v) {
      const int place = group * kColumns + v * Isa::kLanes;
      F32 factor = own_factor<Isa, kType>(stored + (kShares ? 2 * kColumns : 0), group, v);
      if constexpr (kShares) factor *= shared[v];
      if constexpr (kRole == Role::kOffset) {
        const F32 scale = load<F32>(scales + group * copies * kColumns + v * Isa::kLanes);
        factor = kType == Factor::kZeroPoints ? (middle - factor) * scale : factor + middle * scale;
      }
      store(out + place, factor);
    }
  }
  if (copies == 1) return;
  for (int group = groups - 1, block = groups * copies - 1; group >= 0; --group) {
    for (int copy = 0; copy < copies; ++copy, --block) {
      SYMFUSE_UNROLL for (int v = 0; v < kColumns; v += Isa::kLanes)
          store(out + block * kColumns + v, load<F32>(out + group * kColumns + v));
    }
  }
}

template <class Isa, Role kRole, Factor... kTypes>
constexpr void add_decoders(DecodeFactors* by_type) {
  ((by_type[static_cast<int>(kTypes)] = decode_factors<Isa, kTypes, kRole>), ...);
}

template <class Isa>
constexpr FactorKernels factor_kernels() {
  using enum Factor;
  FactorKernels kernels{};
  add_decoders<Isa, Role::kScale, kFp32, kFp16, kBf16, kE8m0, kE4m3, kScaledBytes, kScaledNibbles>(kernels.scales);
  add_decoders<Isa, Role::kOffset, kFp16, kScaledBytes, kScaledNibbles, kZeroPoints>(kernels.offsets);
  return kernels;
}

}  // namespace
}  // namespace symfuse::detail
