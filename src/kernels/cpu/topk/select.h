#pragma once

// Top-k of one array of keys: bound the k-th key, collect the few keys within the bound, and sort those. The bound
// comes from the whole array, not from the part seen so far, so sorted input costs no more than random input.

#include "kernels/cpu/topk/sort.h"

namespace symfuse::detail {
namespace {

/// The hardware's prefetcher stops at the end of each page.
inline constexpr int64_t kPrefetchBytes = 2048;

/// `Bits` is the signed integer of a float's width, and `kInfinity` is its bits for infinity.
template <class Isa, class Bits, int32_t kInfinity>
void make_keys(int32_t* keys, const std::byte* values, int count, bool largest) {
  using I32 = typename Isa::I32;
  constexpr int kLanes = Isa::kLanes;
  constexpr int64_t kBytes = sizeof(Bits);
  constexpr int32_t kMagnitude = (1U << (8 * kBytes - 1)) - 1;
  const int32_t flip = largest ? -1 : 0;
  const auto convert = [=](int64_t first, int64_t lanes) {
    const I32 bits = Isa::sign_extend(load_first<Vector<Bits, kLanes>>(values + first * kBytes, lanes * kBytes));
    const I32 magnitude = bits & kMagnitude;
    store(keys + first, (magnitude > kInfinity ? splat<I32>(kInfinity + 1) : Isa::with_sign(magnitude, bits)) ^ flip);
  };
  if (count < kLanes) {
    convert(0, count);
  } else {
    const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(values) + kPrefetchBytes;  // May pass the row's end.
    for (int64_t i = 0; i < count - kLanes; i += kLanes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + i * kBytes));
      convert(i, kLanes);
    }
    convert(count - kLanes, kLanes);  // Overlapping the last vector is much faster than a partial load.
  }
  const int padded = (count + kKeyBlock - 1) & -kKeyBlock;
  for (int i = count; i < padded; i += kLanes) store(keys + i, splat<I32>(kLastKey));
}

/// A cache line of keys.
inline constexpr int kMinGroups = 16;

/// How many keys a group takes at a time. Few enough that the walk over memory stays nearly in order.
inline constexpr int64_t kStripDepth = 8;

/// A key that at least `k` keys do not exceed. Key i belongs to group i % groups, and the bound is the k-th lowest of
/// the groups' minima. With 2k groups, about 2k ln 2 = 1.4k random keys are within it, and just k sorted ones.
template <class Isa>
int32_t bound_of_kth(const SelectArrays& arrays, int count, int k, int groups) {
  using I32 = typename Isa::I32;
  constexpr int64_t kLanes = Isa::kLanes;
  constexpr int kVectors = kMinGroups / kLanes;
  const int32_t* const keys = arrays.keys;
  int32_t* const minima = arrays.candidate_keys;
  for (int group = 0; group < groups; group += kLanes) store(minima + group, splat<I32>(kLastKey));
  for (int64_t strip = 0; strip < count; strip += kStripDepth * groups) {
    const auto end = min<int64_t>(strip + kStripDepth * groups, count);
    for (int64_t group = 0; group < groups; group += kMinGroups) {
      I32 lowest[kVectors];
      SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) lowest[v] = load<I32>(minima + group + v * kLanes);
      for (int64_t i = strip + group; i < end; i += groups) {
        SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) lowest[v] = min(lowest[v], load<I32>(keys + i + v * kLanes));
      }
      SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) store(minima + group + v * kLanes, lowest[v]);
    }
  }
  sort_keys<Isa>(arrays, minima, groups, k);
  return minima[arrays.order[k - 1]];
}

/// For each set of lanes, as bits: their numbers, and how many they are.
template <int kLanes>
struct LaneSets {
  alignas(64) int32_t members[1 << kLanes][kLanes]{};
  std::uint8_t size[1 << kLanes]{};

  constexpr LaneSets() {
    for (int set = 0; set < 1 << kLanes; ++set) {
      for (int lane = 0; lane < kLanes; ++lane) {
        if ((set >> lane & 1) != 0) members[set][size[set]++] = lane;
      }
    }
  }
};

/// The numbers of some lanes, in order, at the start of a vector.
template <class V>
struct LaneList {
  V members;
  int size;
};

template <class V>
SYMFUSE_INLINE LaneList<V> look_up_lanes(unsigned set) {
  static constexpr LaneSets<kLanesOf<V>> kSets;
  return {load<V>(kSets.members[set]), kSets.size[set]};
}

/// Lists the positions of the keys within `bound`, in order, and returns how many they are. Once there are `k`, a later
/// key that equals the bound has lost its tie with all of them.
template <class Isa>
int find_candidates(int32_t* positions, const int32_t* keys, int count, int k, int32_t bound) {
  using I32 = typename Isa::I32;
  int64_t found = 0;
  for (int first = 0; first < count; first += kKeyBlock) {
    const I32 limit = splat<I32>(found < k ? bound + 1 : bound);
    I32 lowest = limit;
    SYMFUSE_UNROLL for (int i = 0; i < kKeyBlock; i += Isa::kLanes) lowest = min(lowest, load<I32>(keys + first + i));
    if (Isa::lanes_below(lowest, limit) == 0) continue;
    SYMFUSE_UNROLL for (int i = 0; i < kKeyBlock; i += Isa::kLanes) {
      const LaneList<I32> lanes = Isa::list_lanes(Isa::lanes_below(load<I32>(keys + first + i), limit));
      store(positions + found, lanes.members + (first + i));
      found += lanes.size;
    }
  }
  return static_cast<int>(found);
}

template <class Isa>
void select(const SelectArrays& arrays, int count, int k) {
  const int groups = max(power_of_two_from(2 * k), kMinGroups);
  if (count <= 2 * groups) return sort_keys<Isa>(arrays, arrays.keys, count, k);

  int32_t* const positions = arrays.candidate_positions;
  const int32_t bound = bound_of_kth<Isa>(arrays, count, k, groups);
  const int found = find_candidates<Isa>(positions, arrays.keys, count, k, bound);
  int kept = 0;
  for (int i = 0; i < found; ++i) {
    const int32_t key = arrays.keys[positions[i]];
    arrays.candidate_keys[kept] = key;
    positions[kept] = positions[i];
    kept += static_cast<int>(key < bound) | static_cast<int>(i < k);  // The same rule for ties, within a block.
  }
  store(arrays.candidate_keys + kept, splat<typename Isa::I32>(kLastKey));
  sort_keys<Isa>(arrays, arrays.candidate_keys, kept, k);
  for (int i = 0; i < k; ++i) arrays.order[i] = positions[arrays.order[i]];
}

template <class Isa>
void widen_positions(int64_t* wide, const int32_t* positions, int count) {
  constexpr int kLanes = Isa::kLanes;
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(wide + i, __builtin_convertvector(load<Vector<int32_t, kLanes>>(positions + i), Vector<int64_t, kLanes>));
  }
  for (; i < count; ++i) wide[i] = positions[i];
}

}  // namespace
}  // namespace symfuse::detail
