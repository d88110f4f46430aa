#pragma once

#include <cuda_runtime.h>

namespace cub {

/// CUB's promises and no more: only thread 0 gets the result, and the storage is busy until the next barrier.
template <class T, int kThreads>
class BlockReduce {
 public:
  struct TempStorage {
    T values[kThreads];
  };

  explicit BlockReduce(TempStorage& storage) : storage_(storage) {}

  template <class Operation>
  T Reduce(T value, Operation operation) {
    if (blockDim.x != unsigned{kThreads}) emulator::violation("a BlockReduce is for another size of block");
    storage_.values[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x != 0) return T{};
    for (int step = kThreads / 2; step > 0; step /= 2) {
      for (int i = 0; i < step; ++i) storage_.values[i] = operation(storage_.values[i], storage_.values[i + step]);
    }
    return storage_.values[0];
  }

 private:
  TempStorage& storage_;
};

}  // namespace cub
