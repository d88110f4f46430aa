#pragma once

// A bitonic sorting network for 32-bit integers. It has no branch that depends on the data.
//
// Element i of the sorted sequence lives in lane i / vectors of vector i % vectors. So each lane is sorted on its own
// first, and even when lanes merge, most stages compare whole vectors and need no shuffle: 49 of the 55 for 1024
// elements in 8 lanes. A pass over memory runs as many stages as the registers allow.

#include <utility>

#include "kernels/cpu/simd.h"

namespace symfuse::detail {
namespace {

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(std::int32_t);

/// Lane i of the result is lane `Pattern::source(i, lanes)` of `a` followed by `b`.
template <class Pattern, class V, int... kLane>
SYMFUSE_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, Pattern::source(kLane, kLanesOf<V>)...);
}

template <class Pattern, class V>
SYMFUSE_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanesOf<V>>{});
}

template <int kBits>
struct FlipLaneBits {
  static constexpr int source(int lane, int) { return lane ^ kBits; }
};

template <int kBit>
struct SecondIfLaneBit {
  static constexpr int source(int lane, int lanes) { return (lane & kBit) != 0 ? lane + lanes : lane; }
};

/// Interleaves the low or the high halves of each run of four lanes.
template <int kHalf>
struct Zip {
  static constexpr int source(int lane, int lanes) {
    return lane / 4 * 4 + 2 * kHalf + lane % 4 / 2 + lane % 2 * lanes;
  }
};

template <class V>
SYMFUSE_INLINE void order_pair(V& low, V& high) {
  const V least = min(low, high);
  high = max(low, high);
  low = least;
}

/// The stages that compare registers `kDistance` apart, then half as far, and so on.
template <int kDistance, class V, int kCount>
SYMFUSE_INLINE void clean_registers(V (&v)[kCount]) {
  if constexpr (kDistance > 0) {
    SYMFUSE_UNROLL for (int i = 0; i < kCount; ++i) {
      if ((i & kDistance) == 0) order_pair(v[i], v[i + kDistance]);
    }
    clean_registers<kDistance / 2>(v);
  }
}

/// The same between the lanes of one register.
template <int kDistance, class V>
SYMFUSE_INLINE V clean_lanes(V v) {
  if constexpr (kDistance == 0) {
    return v;
  } else {
    const V other = shuffle<FlipLaneBits<kDistance>>(v, v);
    return clean_lanes<kDistance / 2>(shuffle<SecondIfLaneBit<kDistance>>(min(v, other), max(v, other)));
  }
}

/// Batcher's odd-even merge of the registers `kFirst`, `kFirst + kStep`, ... below `kEnd`. Within registers it needs
/// fewer comparisons than the bitonic merge.
template <int kFirst, int kEnd, int kStep, class V>
SYMFUSE_INLINE void merge_registers(V* v) {
  if constexpr (kFirst + 2 * kStep >= kEnd) {
    order_pair(v[kFirst], v[kFirst + kStep]);
  } else {
    merge_registers<kFirst, kEnd, 2 * kStep>(v);
    merge_registers<kFirst + kStep, kEnd, 2 * kStep>(v);
    SYMFUSE_UNROLL for (int i = kFirst + kStep; i < kEnd - kStep; i += 2 * kStep) order_pair(v[i], v[i + kStep]);
  }
}

template <int kFirst, int kCount, class V>
SYMFUSE_INLINE void sort_registers(V* v) {
  if constexpr (kCount > 1) {
    sort_registers<kFirst, kCount / 2>(v);
    sort_registers<kFirst + kCount / 2, kCount / 2>(v);
    merge_registers<kFirst, kFirst + kCount, 1>(v);
  }
}

template <class V>
class Network {
 public:
  static constexpr int64_t kLanes = kLanesOf<V>;
  static constexpr int kMinVectors = 16;

  /// Sorts `count` integers from `data`, which it overwrites, into `out`. They fill at least `kMinVectors` vectors, and
  /// `count` is a power of two.
  static void sort(std::int32_t* out, std::int32_t* data, int count) {
    sort_runs(data, count);
    for (int run = 2 * kMinVectors * kLanes; run <= count; run *= 2) {
      merge_runs(data, count, run);
      clean(data, count, run / 8);
    }
    merge_lanes<2>(data, count);
    transpose(out, data, count);
  }

 private:
  // Lengths and distances below count integers, not vectors.

  template <int kCount>
  SYMFUSE_INLINE static void load_all(V* v, const std::int32_t* from, int64_t step) {
    SYMFUSE_UNROLL for (int i = 0; i < kCount; ++i) v[i] = load<V>(from + i * step);
  }

  template <int kCount>
  SYMFUSE_INLINE static void store_all(std::int32_t* to, int64_t step, const V* v) {
    SYMFUSE_UNROLL for (int i = 0; i < kCount; ++i) store(to + i * step, v[i]);
  }

  static void sort_runs(std::int32_t* data, int64_t count) {
    for (int64_t first = 0; first < count; first += kMinVectors * kLanes) {
      V v[kMinVectors];
      load_all<kMinVectors>(v, data + first, kLanes);
      sort_registers<0, kMinVectors>(v);
      store_all<kMinVectors>(data + first, kLanes, v);
    }
  }

  /// The first three stages that make sorted runs of length `run` from their halves. The first compares each element
  /// with its mirror image, so that no run has to be sorted backwards.
  static void merge_runs(std::int32_t* data, int64_t count, int64_t run) {
    const int64_t step = run / 8;
    for (std::int32_t* first = data; first < data + count; first += run) {
      for (int64_t i = 0; i < step; i += kLanes) {
        std::int32_t* const mirror = first + 5 * step - kLanes - i;
        V v[8];
        load_all<4>(v, first + i, step);
        load_all<4>(v + 4, mirror, step);
        SYMFUSE_UNROLL for (int j = 0; j < 4; ++j) order_pair(v[j], v[7 - j]);
        clean_registers<2>(v);
        store_all<4>(first + i, step, v);
        store_all<4>(mirror, step, v + 4);
      }
    }
  }

  /// Makes sorted sequences of `kWidth` lanes from their halves, and goes on until one spans all lanes.
  template <int kWidth>
  static void merge_lanes(std::int32_t* data, int64_t count) {
    using Mirror = FlipLaneBits<kWidth - 1>;
    using Upper = SecondIfLaneBit<kWidth / 2>;
    const int64_t step = count / 4;
    for (int64_t i = 0; i < step / 2; i += kLanes) {
      std::int32_t* const mirror = data + step - kLanes - i;
      V v[8];
      load_all<4>(v, data + i, step);
      load_all<4>(v + 4, mirror, step);
      SYMFUSE_UNROLL for (int j = 0; j < 4; ++j) {
        V low = v[j];
        V high = shuffle<Mirror>(v[7 - j], v[7 - j]);
        order_pair(low, high);
        const V mirrored = shuffle<Upper>(high, low);
        v[j] = clean_lanes<kWidth / 4>(shuffle<Upper>(low, high));
        v[7 - j] = clean_lanes<kWidth / 4>(shuffle<Mirror>(mirrored, mirrored));
      }
      clean_registers<2>(v);
      store_all<4>(data + i, step, v);
      store_all<4>(mirror, step, v + 4);
    }
    clean(data, count, step);
    if constexpr (kWidth < kLanes) merge_lanes<2 * kWidth>(data, count);
  }

  /// Sorts runs of length `run` that are bitonic in each lane.
  static void clean(std::int32_t* data, int64_t count, int64_t run) {
    for (; run > 16 * kLanes; run /= 8) clean_pass<8>(data, count, run);
    if (run == 16 * kLanes) clean_pass<16>(data, count, 16 * kLanes);
    if (run == 8 * kLanes) clean_pass<8>(data, count, 8 * kLanes);
    if (run == 4 * kLanes) clean_pass<4>(data, count, 4 * kLanes);
  }

  template <int kCount>
  SYMFUSE_INLINE static void clean_pass(std::int32_t* data, int64_t count, int64_t run) {
    const int64_t step = run / kCount;
    for (std::int32_t* first = data; first < data + count; first += run) {
      for (int64_t i = 0; i < step; i += kLanes) {
        V v[kCount];
        load_all<kCount>(v, first + i, step);
        clean_registers<kCount / 2>(v);
        store_all<kCount>(first + i, step, v);
      }
    }
  }

  /// In blocks of 4 x 4, whose shuffles stay within 128 bits.
  static void transpose(std::int32_t* out, const std::int32_t* data, int64_t count) {
    const int64_t vectors = count / kLanes;
    for (int64_t first = 0; first < vectors; first += 4) {
      V v[4];
      load_all<4>(v, data + first * kLanes, kLanes);
      SYMFUSE_UNROLL for (int round = 0; round < 2; ++round) {
        const V zipped[4] = {shuffle<Zip<0>>(v[0], v[2]), shuffle<Zip<1>>(v[0], v[2]), shuffle<Zip<0>>(v[1], v[3]),
                             shuffle<Zip<1>>(v[1], v[3])};
        SYMFUSE_UNROLL for (int i = 0; i < 4; ++i) v[i] = zipped[i];
      }
      SYMFUSE_UNROLL for (int i = 0; i < 4; ++i) {
        store(out + i * vectors + first, __builtin_shufflevector(v[i], v[i], 0, 1, 2, 3));
        if constexpr (kLanes == 8)
          store(out + (i + 4) * vectors + first, __builtin_shufflevector(v[i], v[i], 4, 5, 6, 7));
      }
    }
  }

  static_assert(kLanes == 4 || kLanes == 8);
};

}  // namespace
}  // namespace symfuse::detail
