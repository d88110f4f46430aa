#pragma once

#include <cstddef>
#include <span>

#include "kernels/cpu/topk/table.h"
#include "symfuse/dtype.h"

namespace symfuse::detail {

/// The top-k kernels that run wherever `table` does.
const TopkKernels& topk_kernels(const KernelTable& table);

/// Selects among up to `kMaxKeys` values at a time, in borrowed memory.
class Selector {
 public:
  /// A multiple of the cache line.
  static int64_t scratch_bytes(int64_t capacity);

  Selector(const TopkKernels& kernels, int64_t capacity, std::byte* scratch);

  /// Takes `count` values that are `stride` elements apart, and returns their keys. A caller rules a value out by
  /// setting its key to `kLastKey`.
  std::span<int32_t> load(const void* values, DType type, int64_t count, int64_t stride, bool largest) {
    count_ = static_cast<int>(count);
    const auto* bytes = static_cast<const std::byte*>(values);
    kernels_.make_keys[static_cast<int>(type)](arrays_.keys, stride == 1 ? bytes : gather(bytes, type, stride), count_,
                                               largest);
    return {arrays_.keys, static_cast<std::size_t>(count)};
  }

  /// The positions of the best `k` values, in order. `k` is 1 to their number.
  std::span<const int32_t> best(int64_t k) {
    kernels_.select(arrays_, count_, static_cast<int>(k));
    return {arrays_.order, static_cast<std::size_t>(k)};
  }

 private:
  const std::byte* gather(const std::byte* values, DType type, int64_t stride);

  const TopkKernels& kernels_;
  SelectArrays arrays_;
  int count_ = 0;
};

}  // namespace symfuse::detail
