#pragma once

// From the packed codes and factors of coded_table.h to vectors, one lane for each column.

#include <type_traits>

#include "kernels/cpu/translators.h"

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

/// The two bytes of 16 values in bf16.
struct Bf16Table {
  std::uint8_t low[16];
  std::uint8_t high[16];
};

template <class BitsOf>
constexpr Bf16Table bf16_table(BitsOf bits_of) {
  Bf16Table table{};
  for (int i = 0; i < 16; ++i) {
    table.low[i] = bits_of(i) & 255;
    table.high[i] = bits_of(i) >> 8;
  }
  return table;
}

constexpr unsigned bf16_bits(float value) { return __builtin_bit_cast(std::uint32_t, value) >> 16; }

enum class CodeRange { kAny, kNormal };

/// Gives the codes of one step of a block. Every code's value is exact in bf16.
///
/// - For integer products it is `kUnit` times `signed_bytes`, or times `bytes` - `kMiddle`.
/// - For float products it is `floats`, or two at a time, `pairs`.
template <class Isa, Codes kCodes, CodeRange kRange = CodeRange::kAny>
struct Decoder {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  using Bytes = typename Isa::Bytes;
  static constexpr CodeKind kKind = kind_of(kCodes);
  static constexpr int kBits = kKind.bits;
  static constexpr int kBlockBytes = bits_in_block(kKind) * Isa::kPanelVectors * Isa::kLanes / 8;
  static constexpr int kMiddle = kKind.middle;
  static constexpr float kUnit = kKind.table.unit;
  static constexpr GroupSizes kGroups = kKind.groups;
  /// If so, `Normal` is faster for a block whose codes are all normal.
  static constexpr bool kAreFloats = kKind.storage == CodeKind::Storage::kFloats;
  using Normal = Decoder<Isa, kCodes, CodeRange::kNormal>;

  /// If so, the others read a block of `Planes`, which `translate` fills just ahead of them.
  static constexpr bool kIsTranslated =
      kKind.storage == CodeKind::Storage::kTrits || kKind.storage == CodeKind::Storage::kCodebook;
  using Planes = U32[kBits][Isa::kPanelVectors];

  /// Returns the block to read `step` from. Steps come in their order.
  template <bool kForFloats>
  SYMFUSE_INLINE static const std::byte* translate(Planes& planes, const std::byte* block, int step) {
    if constexpr (kIsTranslated) {
      using Translator = std::conditional_t<kKind.storage == CodeKind::Storage::kTrits, TritTranslator<Isa>,
                                            CodebookTranslator<Isa, kCodes>>;
      if (step % 2 == 1) return reinterpret_cast<const std::byte*>(planes);
      SYMFUSE_UNROLL for (int v = 0; v < Isa::kPanelVectors; ++v) {
        const U32 line = Translator::line(block, step / 2, v);
        planes[step / 2][v] = kForFloats ? split_halves(line) : line;
      }
      return reinterpret_cast<const std::byte*>(planes);
    }
    return block;
  }

  SYMFUSE_INLINE static U32 bytes(const std::byte* block, int step, int vector) {
    if constexpr (kHasTable)
      return Isa::look_up(load<Table>(kTable) + std::uint8_t{kMiddle}, codes(block, step, vector));
    return codes(block, step, vector);
  }

  SYMFUSE_INLINE static U32 signed_bytes(const std::byte* block, int step, int vector) {
    if constexpr (kHasTable) return Isa::look_up(load<Table>(kTable), codes(block, step, vector));
    return bits_as<U32>(bits_as<Bytes>(codes(block, step, vector)) - std::uint8_t{kMiddle});
  }

  SYMFUSE_INLINE static F32 floats(const std::byte* block, int step, int part, int vector) {
    if constexpr (kBits > 4 && !kAreFloats) {
      return signed_byte<Isa>(interleave<std::uint8_t>(U32{}, signed_bytes(block, step, vector), part / 2),
                              part % 2 * 2 + 1);
    } else {
      const U32 both = pairs(block, step, part / 2, vector);
      return bits_as<F32>(part % 2 == 0 ? both << 16 : both & 0xffff0000U);
    }
  }

  SYMFUSE_INLINE static U32 pairs(const std::byte* block, int step, int half, int vector) {
    if constexpr (kAreFloats) {
      return e4m3_pairs(codes(block, step, vector), half);
    } else if constexpr (kBits <= 4) {
      static constexpr Bf16Table kValues = bf16_table(
          [](int code) { return bf16_bits(kUnit * static_cast<float>(kHasTable ? kTable[code] : code - kMiddle)); });
      const U32 indices = codes(block, step, vector);
      return interleave<std::uint8_t>(look_up(kValues.low, indices), look_up(kValues.high, indices), half);
    } else {
      return bits_as<U32>(floats(block, step, 2 * half, vector)) >> 16 |
             bits_as<U32>(floats(block, step, 2 * half + 1, vector));
    }
  }

 private:
  static constexpr bool kHasTable = kKind.has_table;
  static constexpr const std::int8_t* kTable = kKind.table.entries;

  SYMFUSE_INLINE static U32 look_up(const std::uint8_t* table, U32 indices) {
    return Isa::look_up(load<Table>(table), indices);
  }

  template <int kPlaneBits>
  SYMFUSE_INLINE static U32 plane(const std::byte* block, int step, int vector) {
    if constexpr ((kBits & kPlaneBits) == 0) return U32{};
    constexpr int kBelow = kBits & -2 * kPlaneBits;  // The bits of the wider planes, and so their lines.
    constexpr std::uint32_t kMask = (((1U << kPlaneBits) - 1) << kBelow) * 0x01010101U;
    return shifted(load_line<Isa>(block, kBelow + step * kPlaneBits / 8, vector), step * kPlaneBits % 8, kBelow) &
           kMask;
  }

  SYMFUSE_INLINE static U32 codes(const std::byte* block, int step, int vector) {
    return plane<8>(block, step, vector) | plane<4>(block, step, vector) | plane<2>(block, step, vector) |
           plane<1>(block, step, vector);
  }

  /// A normal code's high nibble is that of the low byte of its bf16, and its low nibble decides the high byte. One
  /// without an exponent then needs a correction, which is most of the work. Converting through fp16 is no faster.
  SYMFUSE_INLINE static U32 e4m3_pairs(U32 codes, int half) {
    static constexpr auto kAsNormal = [](unsigned magnitude) { return (magnitude + (120U << 3)) << 4; };
    static constexpr Bf16Table kNormal =
        bf16_table([](int nibble) { return kAsNormal(nibble % 8 << 4) | nibble / 8 << 15; });
    static constexpr Bf16Table kCorrections =
        bf16_table([](int nibble) { return kAsNormal(nibble) ^ bf16_bits(static_cast<float>(nibble) * 0x1p-9F); });
    U32 low = codes & 0xf0f0f0f0U;
    U32 high = look_up(kNormal.high, codes & 0x0f0f0f0fU);
    if constexpr (kRange == CodeRange::kAny) {
      const U32 fractions = low >> 4 | bits_as<U32>(bits_as<Bytes>(codes & 0x87878787U) != 0);  // Or 255, for nothing.
      low ^= look_up(kCorrections.low, fractions);
      high ^= look_up(kCorrections.high, fractions);
    }
    return interleave<std::uint8_t>(low, high, half);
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
  const int64_t element = int64_t{group * Isa::kPanelVectors + vector} * Isa::kLanes;
  if constexpr (kType == Factor::kFp32) return Fp32<Isa>::read(stored + 4 * element);
  if constexpr (kType == Factor::kFp16) return Fp16<Isa>::read(stored + 2 * element);
  if constexpr (kType == Factor::kBf16) return Bf16<Isa>::read(stored + 2 * element);
  if constexpr (kType == Factor::kScaledBytes)
    return signed_byte<Isa>(load_line<Isa>(stored, group / 4, vector), group % 4);
  if constexpr (kType == Factor::kScaledNibbles) return __builtin_convertvector(field(4), F32);
  if constexpr (kType == Factor::kOddNibbles) return __builtin_convertvector(2 * field(4) + 1, F32);
  if constexpr (kType == Factor::kZeroPoints) return __builtin_convertvector(field(8), F32);
  if constexpr (kType == Factor::kE8m0) {
    const I32 exponent = field(8);  // 0 stands for a subnormal, and one past infinity is NaN.
    return bits_as<F32>(max(exponent << 23, splat<I32>(1 << 22)) - (exponent == 255));
  }
  if constexpr (kType == Factor::kE4m3 || kType == Factor::kUe4m3) {
    const I32 magnitude = field(8) & 127;
    const I32 subnormal = bits_as<I32>(__builtin_convertvector(magnitude, F32) * 0x1p-9F);
    const I32 finite = magnitude < 8 ? subnormal : (magnitude + (120 << 3)) << 20;
    const I32 value = finite | (magnitude == 127);
    return bits_as<F32>(kType == Factor::kE4m3 ? value | (field(8) & 128) << 24 : value & (field(8) != 127));
  }
}

enum class Role { kScale, kOffset };

template <class Isa, Factor kType, Role kRole>
void decode_factors(float* __restrict out, const FactorArgs& args) {
  using F32 = typename Isa::F32;
  constexpr int64_t kColumns = int64_t{Isa::kPanelVectors} * Isa::kLanes;
  constexpr bool kShares = is_shared(kType);
  const auto [stored, groups, copies, middle, scales] = args;
  F32 shared[Isa::kPanelVectors] = {};
  SYMFUSE_UNROLL for (int v = 0; kShares && v < Isa::kPanelVectors; ++v) shared[v] =
      own_factor<Isa, Factor::kFp16>(stored, 0, v);
  SYMFUSE_UNROLL for (int group = 0; group < kStageFactors; ++group) {
    if (group == groups) break;
    SYMFUSE_UNROLL for (int v = 0; v < Isa::kPanelVectors; ++v) {
      const int64_t place = group * kColumns + int64_t{v} * Isa::kLanes;
      F32 factor = own_factor<Isa, kType>(stored + (kShares ? 2 * kColumns : 0), group, v);
      if constexpr (kShares) factor *= shared[v];
      if constexpr (kRole == Role::kOffset) {
        const F32 scale = load<F32>(scales + kColumns * group * copies + int64_t{v} * Isa::kLanes);
        factor = kType == Factor::kZeroPoints ? (middle - factor) * scale
                                              : Isa::multiply_add(splat<F32>(middle), scale, factor);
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
  add_decoders<Isa, Role::kScale, kFp32, kFp16, kBf16, kE8m0, kE4m3, kUe4m3, kScaledBytes, kScaledNibbles, kOddNibbles>(
      kernels.scales);
  add_decoders<Isa, Role::kOffset, kFp16, kScaledBytes, kScaledNibbles, kZeroPoints>(kernels.offsets);
  return kernels;
}

}  // namespace
}  // namespace symfuse::detail
