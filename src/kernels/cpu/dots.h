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

constexpr auto kAdd = [](auto a, auto b) { return a + b; };

/// The sum of the vectors of one half of a block.
template <class V, int kVectors>
SYMFUSE_INLINE V sum_of_half(const V (&vectors)[kVectors], int half) {
  V sum = vectors[half * kVectors / 2];
  SYMFUSE_UNROLL for (int v = 1; v < kVectors / 2; ++v) sum += vectors[half * kVectors / 2 + v];
  return sum;
}

template <class Isa>
struct FloatDot {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  using Partial = F32;
  static constexpr bool kIsInteger = false;
  static constexpr int kParts = 4;
  static constexpr int kRows = Isa::kFloatRows;
  static constexpr int kDirectRows = 2;
  /// The partial sums that a row or two need at once, to cover the latency of adding to them.
  static constexpr int kChains = 4;

  template <class Decoder>
  SYMFUSE_INLINE static U32 weights(const std::byte* block, int step, int part, int vector) {
    return bits_as<U32>(Decoder::floats(block, step, part, vector));
  }
  SYMFUSE_INLINE static int word(int step, int part) { return step * kParts + part; }
  SYMFUSE_INLINE static void store_words(std::uint32_t* words, int vector, F32 values) {
    store(words + vector * Isa::kLanes, values);
  }
  SYMFUSE_INLINE static void accumulate(F32& partial, U32 a, U32 codes) {
    partial = Isa::multiply_add(bits_as<F32>(a), bits_as<F32>(codes), partial);
  }
  SYMFUSE_INLINE static F32 finish(F32 partial) { return partial; }
};

/// For A in int8 with a scale for each block, and unsigned codes. An instruction set adds `accumulate`.
template <class Isa, int kTileRows>
struct IntegerDot {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  using Partial = U32;
  using Sums = Vector<std::int32_t, 4>;  ///< Of a group of A, by the place in the step.
  static constexpr bool kIsInteger = true;
  static constexpr int kParts = 1;
  static constexpr int kRows = kTileRows;
  static constexpr int kDirectRows = 4;
  static constexpr int kChains = 4;
  static constexpr int kMostMiddle = 128;  ///< Of the codes that it takes.

  template <class Decoder>
  SYMFUSE_INLINE static U32 weights(const std::byte* block, int step, int /*part*/, int vector) {
    return Decoder::bytes(block, step, vector);
  }
  SYMFUSE_INLINE static int word(int step, int /*part*/) { return step; }
  SYMFUSE_INLINE static void store_words(std::uint32_t* words, const std::int8_t* values) {
    std::memcpy(words, values, kBlockInputs);
  }
  SYMFUSE_INLINE static std::uint32_t correction(int middle, Sums sums) {
    return -middle * fold_lanes<std::int32_t>(sums, kAdd);
  }
  SYMFUSE_INLINE static F32 finish(U32 partial) {
    return __builtin_convertvector(bits_as<typename Isa::I32>(partial), F32);
  }
};

/// For an instruction set whose dense `Product` takes both sides signed.
template <class Isa, class Product>
struct SignedDot : IntegerDot<Isa, Product::kRows> {
  using U32 = typename Isa::U32;

  template <class Decoder>
  SYMFUSE_INLINE static U32 weights(const std::byte* block, int step, int /*part*/, int vector) {
    return Decoder::signed_bytes(block, step, vector);
  }
  SYMFUSE_INLINE static std::uint32_t correction(int /*middle*/, Vector<std::int32_t, 4> /*sums*/) { return 0; }
  SYMFUSE_INLINE static void accumulate(U32& partial, U32 a, U32 codes) { Product::accumulate(partial, a, codes); }
};

/// `PackBlocks`. The codes' unit, a power of two, goes into A, where it costs least.
template <class Isa, class Dot, class Decoder>
void pack_blocks(std::byte* packed, int64_t stride, const float* row, int64_t blocks, bool halves) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  constexpr int kVectors = kBlockInputs / Isa::kLanes;
  for (; blocks > 0; --blocks, row += kBlockInputs, packed += stride) {
    auto& block = *reinterpret_cast<PackedBlock<Dot>*>(packed);
    F32 values[kVectors];
    SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = load<F32>(row + v * Isa::kLanes);
    const auto for_each_group = [&](const auto& vectors, auto describe) {
      if (!halves) return describe(0, sum_of_half(vectors, 0) + sum_of_half(vectors, 1));
      describe(0, sum_of_half(vectors, 0));
      describe(1, sum_of_half(vectors, 1));
    };

    if constexpr (Dot::kIsInteger) {
      I32 largest{};  // Magnitudes order like their bits, with NaN on top.
      SYMFUSE_UNROLL for (const F32 vector : values) largest = max(largest, bits_as<I32>(vector) & 0x7fffffff);
      const float scale =
          int8_scale(bits_as<float>(fold_lanes<std::int32_t>(largest, [](auto a, auto b) { return max(a, b); })));
      I32 steps[kVectors];
      std::int8_t bytes[kBlockInputs];
      SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
        steps[v] = in_steps_of<Isa>(scale, values[v]);
        store(bytes + v * Isa::kLanes, Isa::to_int8(steps[v]));
      }
      Dot::store_words(block.words, bytes);
      block.scale = scale * Decoder::kUnit;
      for_each_group(steps, [&](int half, I32 sum) {
        const auto sums = fold_to_four<std::int32_t>(sum, kAdd);
        block.correction[half] = Dot::correction(Decoder::kMiddle, sums);
        block.sum[half] = scale * static_cast<float>(fold_lanes<std::int32_t>(sums, kAdd));
      });
    } else {
      SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) Dot::store_words(block.words, v, values[v] * Decoder::kUnit);
      for_each_group(values, [&](int half, F32 sum) { block.sum[half] = fold_lanes<float>(sum, kAdd); });
    }
  }
}

}  // namespace
}  // namespace symfuse::detail
