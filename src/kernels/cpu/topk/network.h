#pragma once

// A bitonic sorting network for 32-bit integers. It has no branch that depends on the data.
//
// Element i of the sorted sequence lives in lane i / vectors of vector i % vectors. So each lane is sorted on its own
// first, and even when lanes merge, most stages compare whole vectors and need no shuffle: 45 of the 55 for 1024
// elements in 16 lanes. A pass over memory runs as many stages as the registers allow.

#include <utility>

#include "kernels/cpu/simd.h"
#include "kernels/cpu/topk/table.h"

namespace symfuse::detail {
namespace {

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(std::int32_t);

/// Lane i of the result is lane `Pattern::source(i, lanes)` of `a` followed by `b`.
template <class Pattern, class V, int... kLane>
SYMFUSE_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
  using Floats = Vector<float, kLanesOf<V>>;  // Only for these does GCC consider x86's shuffle of two registers.
  return bits_as<V>(
      __builtin_shufflevector(bits_as<Floats>(a), bits_as<Floats>(b), Pattern::source(kLane, kLanesOf<V>)...));
}

template <class Pattern, class V>
SYMFUSE_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanesOf<V>>{});
}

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

// Stages between lanes work on two registers at once. Their elements, numbered through both, are regrouped so that each
// faces its partner in the other register, and stay so until the next stage. A *grouping* says which element is in
// which slot.

struct InOrder {
  static constexpr int slot(int element, int) { return element; }
  static constexpr int element(int slot, int) { return slot; }
};

/// Element i faces element i ^ kFlip. Of the two, the one without `kBit` is in the first register.
template <int kBit, int kFlip = kBit>
struct Facing {
  static constexpr int slot(int element, int lanes) {
    if ((element & kBit) != 0) return lanes + slot(element ^ kFlip, lanes);
    return element < lanes ? element : element - lanes + kBit;
  }
  static constexpr int element(int slot, int lanes) {
    if (slot >= lanes) return element(slot - lanes, lanes) ^ kFlip;
    return (slot & kBit) == 0 ? slot : slot + lanes - kBit;
  }
};

template <class From, class To, int kRegister>
struct Regrouped {
  static constexpr int source(int lane, int lanes) {
    return From::slot(To::element(kRegister * lanes + lane, lanes), lanes);
  }
};

template <class From, class To, class V>
SYMFUSE_INLINE void regroup(V& a, V& b) {
  const V first = shuffle<Regrouped<From, To, 0>>(a, b);
  b = shuffle<Regrouped<From, To, 1>>(a, b);
  a = first;
}

/// The stages that compare lanes `kDistance` apart, then half as far, and so on. They leave the elements in order.
template <int kDistance, class From, class V>
SYMFUSE_INLINE void clean_lanes(V& a, V& b) {
  if constexpr (kDistance == 0) {
    regroup<From, InOrder>(a, b);
  } else {
    regroup<From, Facing<kDistance>>(a, b);
    order_pair(a, b);
    clean_lanes<kDistance / 2, Facing<kDistance>>(a, b);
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

/// Asks for the next few lines of each stream.
SYMFUSE_INLINE void look_ahead(Lookahead& ahead) {
  if (ahead.steps_left == 0) return;
  --ahead.steps_left;
  for (Lookahead::Stream& stream : ahead.streams) {
    for (int64_t i = 0; i < stream.step; i += 64) __builtin_prefetch(stream.next + i);
    stream.next += stream.step;
  }
}

template <class V>
class Network {
 public:
  static constexpr int64_t kLanes = kLanesOf<V>;
  static constexpr int kMinVectors = kLanes == 16 ? 32 : 16;  // As many as x86 has registers.
  static constexpr int kMinCount = kMinVectors * kLanes;

  /// Sorts `count` integers from `data`, which it overwrites, into `out`. They fill at least `kMinVectors` vectors, and
  /// `count` is a power of two. Between its passes it fetches `ahead`.
  static void sort(std::int32_t* out, std::int32_t* data, int count, Lookahead& ahead) {
    look_ahead(ahead);
    sort_runs(data, count);
    look_ahead(ahead);
    for (int64_t run = int64_t{2} * kMinCount; run <= count; run *= 2) {
      merge_runs(data, count, run);
      clean(data, count, run / 8);
      look_ahead(ahead);
    }
    merge_lanes<2>(data, count, ahead);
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
    for (int64_t first = 0; first < count; first += kMinCount) {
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
  static void merge_lanes(std::int32_t* data, int64_t count, Lookahead& ahead) {
    using Mirrored = Facing<kWidth / 2, kLanes + kWidth - 1>;
    const int64_t step = count / 4;
    for (int64_t i = 0; i < step / 2; i += kLanes) {
      std::int32_t* const mirror = data + step - kLanes - i;
      V v[8];
      load_all<4>(v, data + i, step);
      load_all<4>(v + 4, mirror, step);
      SYMFUSE_UNROLL for (int j = 0; j < 4; ++j) {
        regroup<InOrder, Mirrored>(v[j], v[7 - j]);
        order_pair(v[j], v[7 - j]);
        clean_lanes<kWidth / 4, Mirrored>(v[j], v[7 - j]);
      }
      clean_registers<2>(v);
      store_all<4>(data + i, step, v);
      store_all<4>(mirror, step, v + 4);
    }
    look_ahead(ahead);
    clean(data, count, step);
    look_ahead(ahead);
    if constexpr (kWidth < kLanes) merge_lanes<2 * kWidth>(data, count, ahead);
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

  /// Swaps the blocks off the diagonal, and then those within each block.
  template <int kDistance>
  SYMFUSE_INLINE static void transpose_registers(V* v) {
    SYMFUSE_UNROLL for (int i = 0; i < kLanes; ++i) {
      if ((i & kDistance) == 0) regroup<InOrder, Facing<kDistance>>(v[i], v[i + kDistance]);
    }
    if constexpr (kDistance > 1) transpose_registers<kDistance / 2>(v);
  }

  static void transpose(std::int32_t* out, const std::int32_t* data, int64_t count) {
    const int64_t vectors = count / kLanes;
    for (int64_t first = 0; first < vectors; first += kLanes) {
      V v[kLanes];
      load_all<kLanes>(v, data + first * kLanes, kLanes);
      transpose_registers<kLanes / 2>(v);
      store_all<kLanes>(out + first, vectors, v);
    }
  }
};

}  // namespace
}  // namespace symfuse::detail
