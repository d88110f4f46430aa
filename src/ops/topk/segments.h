#pragma once

#include <cstddef>
#include <span>

#include "base/arithmetic.h"
#include "kernels/cpu/topk/table.h"

namespace symfuse::detail {

/// A row that is too long for one selection, or that threads share, is cut into segments. Each yields a sorted list of
/// its own best, and the lists are merged.
class Segments {
 public:
  struct Entry {
    int32_t key;
    int32_t position;  ///< In the segment.
  };

  /// At least `wanted` segments, for the best `k` of `cols` columns.
  Segments(int64_t cols, int64_t k, int64_t wanted);

  int64_t count() const { return count_; }
  int64_t longest() const { return columns(0).count; }
  Range columns(int64_t segment) const { return even_part(cols_, count_, segment); }

  /// The memory for one row's lists, and the place of a segment's list in it.
  int64_t lists_bytes() const;
  std::span<Entry> list(std::byte* lists, int64_t segment) const;

  /// The columns of the row's best `k`, in order. They lie in `scratch`, which has `merge_bytes()`.
  std::span<const int64_t> merge(std::byte* lists, std::byte* scratch) const;
  int64_t merge_bytes() const;

 private:
  int64_t cols_;
  int64_t k_;
  int64_t count_;
  int64_t list_capacity_;
};

}  // namespace symfuse::detail
