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

inline constexpr auto kAdd = [](auto a, auto b) { return a + b; };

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
  using Sums = Vector<std::int32_t, 4>;  ///< Of a group of A, by the place in the step.
  static constexpr bool kIsInteger = true;
  static constexpr int kParts = 1;
  static constexpr int kRows = kTileRows;
  static constexpr int kDirectRows = 4;
  static constexpr int kChains = 8;
  static constexpr int kMostHeldSums = 0;
  static constexpr int kMostMiddle = 128;  ///< Of the codes that it takes.

  template <class Decoder>
  SYMFUSE_INLINE static U32 weights(const std::byte* block, int step, int /*part*/, int vector) {
    return Decoder::bytes(block, step, vector);
  }
  SYMFUSE_INLINE static int word(int step, int /*part*/) { return step; }
  SYMFUSE_INLINE static void store_words(std::uint32_t* words, const I32* values) {
    SYMFUSE_UNROLL for (int v = 0; v < kBlockInputs / Isa::kLanes; ++v)
        store(words + v * Isa::kLanes / 4, Isa::to_int8(values[v]));
  }
  SYMFUSE_INLINE static std::uint32_t correction(int middle, Sums sums) {
    return -middle * fold_lanes<std::int32_t>(sums, kAdd);
  }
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
  SYMFUSE_INLINE static std::uint32_t correction(int /*middle*/, Vector<std::int32_t, 4> /*sums*/) { return 0; }
  SYMFUSE_INLINE static void accumulate(U32& partial, U32 a, U32 codes) { Product::accumulate(partial, a, codes); }
};

/// Calls `describe(half, sum)` for a block, or for each of its `halves`, with the sum of its vectors.
template <class V, int kVectors, class Describe>
SYMFUSE_INLINE void for_each_group(const V (&vectors)[kVectors], bool halves, Describe describe) {
  V sums[2] = {vectors[0], vectors[kVectors / 2]};
  SYMFUSE_UNROLL for (int v = 1; v < kVectors / 2; ++v) {
    sums[0] += vectors[v];
    sums[1] += vectors[kVectors / 2 + v];
  }
  if (!halves) return describe(0, sums[0] + sums[1]);
  describe(0, sums[0]);
  describe(1, sums[1]);
}

/// `PackBlocks` for a `FloatDot`.
template <class Isa, class Dot>
void pack_float_blocks(std::byte* packed, int64_t stride, const float* row, int64_t blocks, bool halves) {
  using F32 = typename Isa::F32;
  for (; blocks > 0; --blocks, row += kBlockInputs, packed += stride) {
    auto& block = *reinterpret_cast<PackedBlock<Dot>*>(packed);
    F32 values[kBlockInputs / Isa::kLanes];
    SYMFUSE_UNROLL for (int v = 0; v < kBlockInputs / Isa::kLanes; ++v) {
      values[v] = load<F32>(row + v * Isa::kLanes);
      Dot::store_words(block.words, v, values[v]);
    }
    for_each_group(values, halves, [&](int half, F32 sum) { block.sum[half] = fold_lanes<float>(sum, kAdd); });
  }
}

/// And for an `IntegerDot`. The codes' unit goes into the scale of A, where it costs least. Each of the two loops is a
/// long chain of latencies, and apart, several blocks' chains overlap.
template <class Isa, class Dot, class Decoder>
void pack_int8_blocks(std::byte* packed, int64_t stride, const float* row, int64_t blocks, bool halves) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  constexpr int kVectors = kBlockInputs / Isa::kLanes;
  float scales[kStageInputs / kBlockInputs];
  for (int64_t index = 0; index < blocks; ++index) {
    I32 largest{};  // Magnitudes order like their bits, with NaN on top.
    SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) largest =
        max(largest, load<I32>(row + (index * kVectors + v) * Isa::kLanes) & 0x7fffffff);
    scales[index] =
        int8_scale(bits_as<float>(fold_lanes<std::int32_t>(largest, [](auto a, auto b) { return max(a, b); })));
  }
  for (int64_t index = 0; index < blocks; ++index, row += kBlockInputs, packed += stride) {
    auto& block = *reinterpret_cast<PackedBlock<Dot>*>(packed);
    const float scale = scales[index];
    I32 steps[kVectors];
    SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) steps[v] =
        in_steps_of<Isa>(scale, load<F32>(row + v * Isa::kLanes));
    Dot::store_words(block.words, steps);
    block.scale = scale * Decoder::kUnit;
    for_each_group(steps, halves, [&](int half, I32 sum) {
      const auto sums = fold_to_four<std::int32_t>(sum, kAdd);
      block.correction[half] = Dot::correction(Decoder::kMiddle, sums);
      block.sum[half] = scale * static_cast<float>(fold_lanes<std::int32_t>(sums, kAdd));
    });
  }
}

template <class Isa, class Dot, class Decoder>
constexpr PackBlocks block_packer() {
  if constexpr (Dot::kIsInteger) {
    return pack_int8_blocks<Isa, Dot, Decoder>;
  } else {
    return pack_float_blocks<Isa, Dot>;
  }
}

}  // namespace
}  // namespace symfuse::detail
