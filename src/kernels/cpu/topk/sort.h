#pragma once

// A stable sort of keys that yields their positions.

#include "kernels/cpu/topk/network.h"
#include "kernels/cpu/topk/table.h"

namespace symfuse::detail {
namespace {

/// Up to here, comparing all pairs costs less than the smallest network.
inline constexpr int kMaxCounted = 32;

/// For the sorts that would leave most of a wider network empty.
template <class Isa>
using ShortVector = Vector<int32_t, (Isa::kLanes > 8 ? 8 : Isa::kLanes)>;

/// The bits that it takes to write `value`.
SYMFUSE_INLINE int bit_width(std::uint32_t value) { return value == 0 ? 0 : 32 - __builtin_clz(value); }

SYMFUSE_INLINE int power_of_two_from(int value) { return 1 << bit_width(value - 1); }

/// A key's place is the number of keys that are lower, or equal and earlier.
template <class Isa>
void sort_by_counting(int32_t* order, const int32_t* keys, int count) {
  using I32 = ShortVector<Isa>;
  int32_t places[kMaxCounted];
  for (int first = 0; first < count; first += kLanesOf<I32>) {
    const I32 mine = load<I32>(keys + first);
    I32 distance = lane_numbers<I32>() + first;
    I32 place{};
    for (int other = 0; other < count; ++other, distance -= 1) {
      place -= splat<I32>(keys[other]) < mine - (distance > 0);  // A comparison that holds gives -1.
    }
    store(places + first, place);
  }
  for (int i = 0; i < count; ++i) order[places[i]] = i;
}

/// Sorts *words* of 32 bits that hold a key above its position, twice as many to a vector as whole pairs would be. A
/// word has the key's offset from the lowest key, less the low bits that do not fit. Words that differ only in those
/// bits end up next to each other, and are sorted again by them.
template <class Isa>
class WordSort {
 public:
  WordSort(const SelectArrays& arrays, const int32_t* keys, int count)
      : arrays_(arrays), keys_(keys), count_(count), position_bits_(bit_width(count - 1)) {
    I32 lowest = load<I32>(keys + count - kLanes);  // The last vector steps back from the padding.
    I32 highest = lowest;
    for (int i = 0; i < count - kLanes; i += kLanes) {
      lowest = min(lowest, load<I32>(keys + i));
      highest = max(highest, load<I32>(keys + i));
    }
    lowest_ = fold_lanes<int32_t>(lowest, [](auto a, auto b) { return min(a, b); });
    const std::uint32_t range = fold_lanes<int32_t>(highest, [](auto a, auto b) { return max(a, b); }) - lowest_;
    dropped_bits_ = max(0, bit_width(range) + position_bits_ - 32);
  }

  /// Leaves the positions of the `k` lowest keys in `order`.
  void run(int k) const {
    int32_t* const order = arrays_.order;
    pack();
    sort_words(order, count_);
    if (dropped_bits_ > 0) repair_collisions(k);
    const int32_t mask = position_mask();
    for (int i = 0; i < k; i += kLanes) store(order + i, load<I32>(order + i) & mask);
  }

 private:
  using I32 = typename Isa::I32;
  using U32 = typename Isa::U32;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr unsigned kAllLanes = (1U << kLanes) - 1;
  static constexpr int kMaxInserted = 16;

  int32_t position_mask() const { return (1 << position_bits_) - 1; }

  void pack() const {
    const WordSort self = *this;  // A copy that the stores cannot alias.
    int32_t* const words = arrays_.unsorted;
    U32 positions = lane_numbers<U32>() + 0x80000000U;  // The network compares with a sign.
    for (int i = 0; i < self.count_; i += kLanes, positions += kLanes) {
      const U32 offsets = load<U32>(self.keys_ + i) - self.lowest_;
      store(words + i, (offsets >> self.dropped_bits_ << self.position_bits_) ^ positions);
    }
  }

  /// Sorts the first `count` words of `unsorted`.
  void sort_words(int32_t* out, int count) const {
    int32_t* const words = arrays_.unsorted;
    const int padded = max(power_of_two_from(count), Network<ShortVector<Isa>>::kMinCount);
    for (int i = count; i < padded; i += kLanes) store(words + i, splat<I32>(INT32_MAX));
    if (padded < Network<I32>::kMinCount) return Network<ShortVector<Isa>>::sort(out, words, padded, arrays_.ahead);
    Network<I32>::sort(out, words, padded, arrays_.ahead);
  }

  void repair_collisions(int k) const {
    int32_t* const words = arrays_.order;
    const int32_t key_mask = ~position_mask();
    const int limit = min(k, count_ - 1);
    store(words + count_, ~splat<I32>(words[count_ - 1]));  // Ends the last run.
    for (int first = 0; first < limit;) {
      const I32 last_with_same_key = load<I32>(words + first) | ~key_mask;
      const unsigned collisions = Isa::lanes_below(last_with_same_key, load<I32>(words + first + 1)) ^ kAllLanes;
      if (collisions == 0) {
        first += kLanes;
        continue;
      }
      first += __builtin_ctz(collisions);
      if (first >= limit) break;
      int end = first + 2;
      while (((words[end] ^ words[first]) & key_mask) == 0) ++end;
      if (end == first + 2) {
        sort_two(words + first);
      } else {
        sort_by_dropped_bits(words + first, end - first);
      }
      first = end;
    }
  }

  /// The usual collision. Their order is a toss-up, so there is no branch on it.
  void sort_two(int32_t* run) const {
    const int32_t words[2] = {run[0], run[1]};
    const auto swap = static_cast<int>(keys_[words[1] & position_mask()] < keys_[words[0] & position_mask()]);
    run[swap] = words[0];
    run[1 - swap] = words[1];
  }

  /// No more bits are dropped than a position has, so this time all of them fit.
  void sort_by_dropped_bits(int32_t* run, int count) const {
    int32_t* const words = arrays_.unsorted;
    bool in_order = true;
    for (int i = 0; i < count; ++i) {
      const int32_t position = run[i] & position_mask();
      const std::uint32_t dropped = (keys_[position] - lowest_) & ((1U << dropped_bits_) - 1);
      words[i] = static_cast<int32_t>(dropped << position_bits_) | position;
      in_order &= i == 0 || words[i - 1] < words[i];
    }
    if (in_order) return;
    if (count > kMaxInserted) {
      sort_words(arrays_.sorted, count);
      std::memcpy(run, arrays_.sorted, count * sizeof(int32_t));
      return;
    }
    for (int i = 0; i < count; ++i) {
      int place = i;
      for (; place > 0 && run[place - 1] > words[i]; --place) run[place] = run[place - 1];
      run[place] = words[i];
    }
  }

  const SelectArrays& arrays_;
  const int32_t* keys_;
  int count_;
  int position_bits_;
  int dropped_bits_;
  std::uint32_t lowest_;
};

/// Leaves the positions of the `k` lowest of `keys` in `arrays.order`. Keys are padded to a whole vector.
template <class Isa>
void sort_keys(const SelectArrays& arrays, const int32_t* keys, int count, int k) {
  if (count <= kMaxCounted) {
    sort_by_counting<Isa>(arrays.order, keys, count);
  } else {
    WordSort<Isa>(arrays, keys, count).run(k);
  }
}

}  // namespace
}  // namespace symfuse::detail
