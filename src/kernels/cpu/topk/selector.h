#pragma once

#include <cstddef>
#include <span>

#include "kernels/cpu/topk/table.h"
#include "symfuse/dtype.h"

namespace symfuse::detail {

/// The best top-k kernels for rows of `count` values, of those that run wherever `table` does.
const TopkKernels& topk_kernels(const KernelTable& table, int64_t count);

/// Selects among up to `kMaxKeys` values at a time, in borrowed memory.
class Selector {
 public:
  using Bytes = std::span<const std::byte>;

  /// A multiple of the cache line.
  static int64_t scratch_bytes(int64_t capacity);

  Selector(const KernelTable& table, int64_t capacity, std::byte* scratch);

  /// Takes `count` values that are `stride` elements apart, and returns their keys. A caller rules a value out by
  /// setting its key to `kLastKey`.
  std::span<int32_t> load(const void* values, DType type, int64_t count, int64_t stride, bool largest) {
    count_ = static_cast<int>(count);
    const auto* bytes = static_cast<const std::byte*>(values);
    kernels_ = &topk_kernels(table_, count);
    kernels_->make_keys[static_cast<int>(type)](arrays_.keys, stride == 1 ? bytes : gather(bytes, type, stride), count_,
                                                largest);
    return {arrays_.keys, static_cast<std::size_t>(count)};
  }

  /// What the caller will read and write after the next `best`.
  void fetch_while_sorting(Bytes next_row, Bytes values, Bytes indices);

  /// The positions of the best `k` values, in order. `k` is 1 to their number.
  std::span<const int32_t> best(int64_t k) {
    kernels_->select(arrays_, count_, static_cast<int>(k));
    return {arrays_.order, static_cast<std::size_t>(k)};
  }

 private:
  const std::byte* gather(const std::byte* values, DType type, int64_t stride);

  const KernelTable& table_;
  const TopkKernels* kernels_ = nullptr;  ///< For the values that were loaded last.
  SelectArrays arrays_;
  int count_ = 0;
};

}  // namespace symfuse::detail
