#pragma once

#include <algorithm>
#include <cstdint>

#include <cuda_runtime.h>

namespace cub {

/// CUB's promises and no more: a stable sort by some bits of the keys, whose storage is busy until the next barrier.
template <class Key, int kThreads, int kItems, class Value>
class BlockRadixSort {
 public:
  struct Pair {
    Key key;
    Value value;
  };
  struct TempStorage {
    Pair pairs[kThreads * kItems];
  };

  explicit BlockRadixSort(TempStorage& storage) : pairs_(storage.pairs) {}

  void SortBlockedToStriped(Key (&keys)[kItems], Value (&values)[kItems], int begin_bit, int end_bit) {
    if (blockDim.x != unsigned{kThreads}) emulator::violation("a BlockRadixSort is for another size of block");
    for (int i = 0; i < kItems; ++i) pairs_[threadIdx.x * kItems + i] = {keys[i], values[i]};
    __syncthreads();
    if (threadIdx.x == 0) {
      const std::uint64_t mask = (std::uint64_t{1} << end_bit) - (std::uint64_t{1} << begin_bit);
      std::stable_sort(pairs_, pairs_ + kThreads * kItems,
                       [=](Pair a, Pair b) { return (a.key & mask) < (b.key & mask); });
    }
    __syncthreads();
    for (int i = 0; i < kItems; ++i) {
      keys[i] = pairs_[i * kThreads + threadIdx.x].key;
      values[i] = pairs_[i * kThreads + threadIdx.x].value;
    }
  }

 private:
  Pair* pairs_;
};

}  // namespace cub
