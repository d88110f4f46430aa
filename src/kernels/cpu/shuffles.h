#pragma once

// Shuffles. Most stay within each *quad*, or 16 bytes of a vector, where every instruction set has fast ones.

#include "kernels/cpu/simd.h"

namespace symfuse::detail {
namespace {

/// Lane i of the result is lane `kPick(i)` of `first` followed by `second`, all as vectors of `T`.
template <class T, auto kPick, class V>
SYMFUSE_INLINE V shuffle(V first, V second) {
  using Lanes = Vector<T, sizeof(V) / sizeof(T)>;
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return bits_as<V>(__builtin_shufflevector(bits_as<Lanes>(first), bits_as<Lanes>(second), kPick(kLane)...));
  }
  (std::make_integer_sequence<int, sizeof(V) / sizeof(T)>());
}

template <int kLanes, int kInQuad, int kHalf>
constexpr int interleaved_lane(int lane) {
  return lane / kInQuad * kInQuad + (kHalf * kInQuad + lane % kInQuad) / 2 + lane % 2 * kLanes;
}

/// Interleaves the elements in one half of each quad of `even` with those in the same half of `odd`.
template <class T, class V>
SYMFUSE_INLINE V interleave(V even, V odd, int half) {
  constexpr int kLanes = sizeof(V) / sizeof(T);
  return half == 0 ? shuffle<T, interleaved_lane<kLanes, 16 / sizeof(T), 0>>(even, odd)
                   : shuffle<T, interleaved_lane<kLanes, 16 / sizeof(T), 1>>(even, odd);
}

constexpr int split_lane(int half) { return half / 8 * 8 + half % 4 * 2 + half % 8 / 4; }

/// Puts the low halves of each quad's words before the high ones.
template <class V>
SYMFUSE_INLINE V split_halves(V words) {
  return shuffle<std::uint16_t, split_lane>(words, words);
}

/// And back.
template <class V>
SYMFUSE_INLINE V join_halves(V halves) {
  return interleave<std::uint16_t>(halves, interleave<std::uint64_t>(halves, halves, 1), 0);
}

template <int kLanes, int kStage, int kHalf>
constexpr int exchanged_lane(int lane) {
  return (lane & ~kStage) + kHalf * kStage + ((lane & kStage) != 0 ? kLanes : 0);
}

/// What a stage of `transpose` makes of two vectors: the first of its results, or the second.
template <int kStage, int kHalf, class V>
SYMFUSE_INLINE V exchanged(V a, V b) {
  if constexpr (kStage < 4) {
    return interleave<std::uint32_t>(a, b, kHalf);
  } else {
    return shuffle<std::uint32_t, exchanged_lane<sizeof(V) / 4, kStage, kHalf>>(a, b);
  }
}

/// Transposes each square of `kSize` words by as many vectors. Stage s lets the vectors that are s apart exchange half
/// of their lanes. Stages 2 and 1 interleave, which transposes each 4 x 4 within its quads. The others move those.
template <int kSize, int kStage = kSize / 2, class V>
SYMFUSE_INLINE void transpose(V (&square)[kSize]) {
  SYMFUSE_UNROLL for (int i = 0; i < kSize; ++i) {
    if ((i & kStage) != 0) continue;
    const V a = square[i];
    const V b = square[i + kStage];
    square[i] = exchanged<kStage, 0>(a, b);
    square[i + kStage] = exchanged<kStage, 1>(a, b);
  }
  if constexpr (kStage > 1) transpose<kSize, kStage / 2>(square);
}

/// A vector of `kLanes` words, with quad i from `place(i)`.
template <int kLanes, class Place>
SYMFUSE_INLINE Vector<std::uint32_t, kLanes> load_quads(Place place, int first = 0) {
  if constexpr (kLanes == 4) {
    return load<Vector<std::uint32_t, 4>>(place(first));
  } else {
    const auto low = load_quads<kLanes / 2>(place, first);
    const auto high = load_quads<kLanes / 2>(place, first + kLanes / 8);
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
      return __builtin_shufflevector(low, high, kLane...);
    }
    (std::make_integer_sequence<int, kLanes>());
  }
}

template <class V>
SYMFUSE_INLINE void store_quads(std::byte* first, int64_t stride, V words) {
  if constexpr (sizeof(V) == 16) {
    store(first, words);
  } else {
    using Half = Vector<std::uint32_t, sizeof(V) / 8>;
    store_quads(first, stride, half_of<Half>(words, 0));
    store_quads(first + int64_t{sizeof(Half) / 16} * stride, stride, half_of<Half>(words, 1));
  }
}

}  // namespace
}  // namespace symfuse::detail
