#pragma once

#include <algorithm>

#include "kernels/cpu/kernel_table.h"
#include "runtime/circle.h"
#include "symfuse/tensor.h"

namespace symfuse::detail {

/// Slice `index` of `count` of a matrix's outputs. No panel is padded for a cut, and no two PEs write one cache line.
/// The longer slices come first, and each `turn` passes them on to those behind them, in a circle.
constexpr Range slice_of(int64_t outputs, int count, int index, int turn = 0) {
  const int64_t steps = ceil_div(outputs, kColumnStep);
  const int64_t longer = steps % count;
  const int64_t first_longer = turn * longer % count;
  const auto start_of = [&](int64_t slice) {
    const int64_t longer_before = std::clamp<int64_t>(slice - first_longer, 0, longer) +
                                  std::clamp<int64_t>(first_longer + longer - count, 0, slice);
    return (steps / count * slice + longer_before) * kColumnStep;
  };
  return Range{0, outputs}.part(start_of(index), start_of(index + 1) - start_of(index));
}

/// No slice of any turn is longer.
constexpr Range longest_slice(int64_t outputs, int count) { return slice_of(outputs, count, 0); }

/// A whole number of cache lines that holds any slice of a row.
inline int64_t slice_bytes(int64_t outputs, int count, DType type) {
  return round_up(longest_slice(outputs, count).count * size_of(type), kCacheLine);
}

/// Rows in the workspace that each member of a circle writes for the others. A member that maps the writer reads them
/// where they are, so they are written once however many read them. Any other gets them in one message, at the same
/// place in its own workspace.
class Lanes {
 public:
  /// Each member has a lane of `rows`. With 0 they all have the same one, and write different rows of it.
  Lanes(const Circle& circle, Channel channel, Address start, int64_t rows, int64_t stride)
      : circle_(circle), channel_(channel), start_(start), lane_bytes_(rows * stride), stride_(stride) {}

  std::byte* own_row(int64_t row) const { return own_lane_ + row * stride_; }
  TensorView own_rows(DType type, int64_t rows, int64_t columns) const {
    return {own_lane_, type, {rows, columns}, {stride_ / size_of(type), 1}};
  }

  /// Tells `reader` that these rows are written.
  void offer(int reader, Range rows) const;

  /// Once `writer`'s signal has been consumed.
  const std::byte* row_from(int writer, int64_t row) const;

  /// Joins the slices of `writers` into whole rows of `out`, in which each has the columns `slice(its index)`. They lie
  /// `offset` bytes into the rows from `first_row` on.
  void join(const TensorView& out, Range writers, FunctionRef<Range(int)> slice, int64_t first_row,
            int64_t offset = 0) const;

 private:
  Address address_of(int writer, int64_t row) const { return start_ + writer * lane_bytes_ + row * stride_; }

  const Circle circle_;
  const Channel channel_;
  const Address start_;
  const int64_t lane_bytes_;
  const int64_t stride_;
  std::byte* const own_lane_ = address_of(circle_.me(), 0).local();
};

}  // namespace symfuse::detail
