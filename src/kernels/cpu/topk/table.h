#pragma once

// What each instruction set provides for top-k. Like kernel_table.h, this holds only plain data.
//
// The kernels work on *keys*: integers that rise in the order of the result, and are equal where values tie. One
// selection then serves every type and both directions, and never meets a NaN.

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/kernel_table.h"

namespace symfuse::detail {

using std::int32_t;

/// The most keys in one selection. They stay in the L2 cache, and a position takes less than half of a 32-bit word.
inline constexpr int kMaxKeys = 1 << 15;

/// An array of keys is padded to a multiple of this with `kLastKey`, which follows the key of every value.
inline constexpr int kKeyBlock = 64;
inline constexpr int32_t kLastKey = 0x7fff0000;

/// Memory that will be needed after a sort. A long sort takes about as long as the misses would, and hides them by
/// fetching a step of each stream between its passes.
struct Lookahead {
  /// As many as the sort of 1024 keys has room for.
  static constexpr int kSteps = 11;

  struct Stream {
    const std::byte* next;
    int64_t step;
  };

  Stream streams[3];
  int steps_left;
};

/// The arrays of one selection. Each has room for the keys rounded up to a power of two and `kMinCapacity`, and for a
/// block more.
struct SelectArrays {
  static constexpr int kMinCapacity = 128;

  int32_t* keys;
  int32_t* order;  ///< The result.
  int32_t* candidate_keys;
  int32_t* candidate_positions;
  int32_t* unsorted;
  int32_t* sorted;
  mutable Lookahead ahead;
};

struct TopkKernels {
  /// Writes the keys of `count` values, and pads them. By `DType`.
  void (*make_keys[3])(int32_t* keys, const std::byte* values, int count, bool largest);
  /// Leaves the positions of the `k` lowest of `count` keys in `order`, by key and then by position. `k` is at least 1.
  void (*select)(const SelectArrays& arrays, int count, int k);
  /// Positions as 64-bit indices.
  void (*widen)(int64_t* wide, const int32_t* positions, int count);
  /// In place, with the same bits on every instruction set.
  void (*softmax)(float* row, int count);
  void (*sigmoid)(float* row, int count);
};

extern const TopkKernels kPortableTopkKernels;
extern const TopkKernels kAvx2TopkKernels;
extern const TopkKernels kAvx512TopkKernels;

}  // namespace symfuse::detail
