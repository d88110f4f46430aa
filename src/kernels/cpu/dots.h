#pragma once

// A *dot* says how a group of codes meets an encoding of A. Each of a step's `kParts` parts meets one 32-bit word of A,
// and adds to a partial sum. When the group ends, the kernel scales the partial sum and adds it to the result.

#include "kernels/cpu/decoders.h"
#include "kernels/cpu/row_kernels.h"

namespace symfuse::detail {
namespace {

/// A block of a row of A. Where there are two of a field, one is for each half; a whole block uses the first.
template <class Dot>
struct PackedBlock {
  std::uint32_t words[kBlockSteps * Dot::kParts];
  float sum[2];  ///< Of the values, for the weights' offsets.
  // For integers.
  std::uint32_t correction[2];  ///< What a partial sum starts from, so that unsigned codes count from their middle.
  float scale;
};

template <class Isa>
struct FloatDot {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  using Partial = F32;
  static constexpr bool kIsInteger = false;
  static constexpr int kParts = 4;
  static constexpr int kRows = Isa::kFloatRows;
  static constexpr int kDirectRows = 2;
  /// The partial sums that a row or two work on at once. That hides the latency of adding to them, and reads several
  /// panels, which memory delivers faster than one.
  static constexpr int kChains = 4;
  static constexpr int kMostHeldSums = 0;  ///< The vectors of sums that fit the registers, beside their partial sums.

  /// Whether it suits codes with this `CodeKind::middle`.
  static constexpr bool takes(int /*middle*/) { return true; }

  template <class Decoder>
  SYMFUSE_INLINE static U32 weights(const std::byte* block, int step, int part, int vector) {
    return bits_as<U32>(Decoder::floats(block, step, part, vector));
  }
  SYMFUSE_INLINE static int word(int step, int part) { return step * kParts + part; }
  SYMFUSE_INLINE static void store_words(std::uint32_t* words, int vector, F32 values) {
    store(words + vector * Isa::kLanes, values);
  }
  SYMFUSE_INLINE static void accumulate(F32& partial, U32 a, U32 codes) {
    accumulate_floats<Isa>(partial, bits_as<F32>(a), bits_as<F32>(codes));
  }
  SYMFUSE_INLINE static F32 finish(F32 partial) { return partial; }
};

/// For A in int8 with a scale for each block, and unsigned codes. An instruction set adds `accumulate`.
template <class Isa, int kTileRows>
struct IntegerDot {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  using I32 = typename Isa::I32;
  using Partial = U32;
  static constexpr bool kIsInteger = true;
  static constexpr int kParts = 1;
  static constexpr int kRows = kTileRows;
  static constexpr int kDirectRows = 4;
  static constexpr int kChains = 8;
  static constexpr int kMostHeldSums = 0;

  static constexpr bool takes(int middle) { return middle > 0; }

  template <class Decoder>
  SYMFUSE_INLINE static U32 weights(const std::byte* block, int step, int /*part*/, int vector) {
    return Decoder::bytes(block, step, vector);
  }
  SYMFUSE_INLINE static int word(int step, int /*part*/) { return step; }
  SYMFUSE_INLINE static void store_words(std::uint32_t* words, const std::int8_t* values) {
    std::memcpy(words, values, kBlockInputs);
  }
  /// From a group's `Int8Block::Sums`.
  SYMFUSE_INLINE static std::uint32_t correction(int middle, int front, int back) { return -middle * (front + back); }
  SYMFUSE_INLINE static F32 finish(U32 partial) { return __builtin_convertvector(bits_as<I32>(partial), F32); }
};

/// For an instruction set whose dense `Product` takes both sides signed.
template <class Isa, class Product>
struct SignedDot : IntegerDot<Isa, Product::kRows> {
  using U32 = typename Isa::U32;

  template <class Decoder>
  SYMFUSE_INLINE static U32 weights(const std::byte* block, int step, int /*part*/, int vector) {
    return Decoder::signed_bytes(block, step, vector);
  }
  SYMFUSE_INLINE static std::uint32_t correction(int /*middle*/, int /*front*/, int /*back*/) { return 0; }
  SYMFUSE_INLINE static void accumulate(U32& partial, U32 a, U32 codes) { Product::accumulate(partial, a, codes); }
};

/// `PackBlocks` for a `FloatDot`.
template <class Isa, class Dot>
void pack_float_blocks(std::byte* packed, int64_t stride, const std::byte* row, int64_t blocks, bool halves) {
  using F32 = typename Isa::F32;
  constexpr int kVectors = kBlockInputs / Isa::kLanes;
  for (; blocks > 0; --blocks, packed += stride) {
    auto& block = *reinterpret_cast<PackedBlock<Dot>*>(packed);
    F32 sums[2];
    SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v, row += sizeof(F32)) {
      const F32 values = load<F32>(row);
      Dot::store_words(block.words, v, values);
      F32& sum = sums[2 * v / kVectors];
      sum = 2 * v % kVectors == 0 ? values : sum + values;
    }
    block.sum[0] = fold_lanes<float>(halves ? sums[0] : sums[0] + sums[1], kAdd);
    if (halves) block.sum[1] = fold_lanes<float>(sums[1], kAdd);
  }
}

/// And for an `IntegerDot`. The codes' unit goes into the scale of A, where it costs least.
template <class Dot, class Decoder>
void pack_int8_blocks(std::byte* packed, int64_t stride, const std::byte* row, int64_t blocks, bool halves) {
  for (const auto* from = reinterpret_cast<const Int8Block*>(row); blocks > 0; --blocks, ++from, packed += stride) {
    auto& block = *reinterpret_cast<PackedBlock<Dot>*>(packed);
    const float scale = from->scale;
    const Int8Block::Sums first = from->halves[0];
    const Int8Block::Sums second = from->halves[1];
    const auto describe = [&](int half, int front, int back) {
      block.correction[half] = Dot::correction(Decoder::kMiddle, front, back);
      block.sum[half] = scale * static_cast<float>(front + back);
    };
    Dot::store_words(block.words, from->values);
    block.scale = scale * Decoder::kUnit;
    if (halves) {
      describe(0, first.front, first.back);
      describe(1, second.front, second.back);
    } else {
      describe(0, first.front + second.front, first.back + second.back);
    }
  }
}

template <class Isa, class Dot, class Decoder>
constexpr PackBlocks block_packer() {
  if constexpr (Dot::kIsInteger) {
    return pack_int8_blocks<Dot, Decoder>;
  } else {
    return pack_float_blocks<Isa, Dot>;
  }
}

}  // namespace
}  // namespace symfuse::detail
