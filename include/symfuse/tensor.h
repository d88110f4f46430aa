#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

#include "symfuse/device.h"
#include "symfuse/dtype.h"
#include "symfuse/error.h"

namespace symfuse {

/// One number per axis: a shape, or strides.
class Dims {
 public:
  static constexpr int kMaxRank = 8;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const std::int64_t> values) {
    if (values.size() > kMaxRank) {
      throw Error(ErrorCode::kInvalidArgument, "a tensor has at most 8 axes, not " + std::to_string(values.size()));
    }
    rank_ = static_cast<int>(values.size());
    for (std::size_t axis = 0; axis < values.size(); ++axis) values_[axis] = values[axis];
  }

  int rank() const { return rank_; }
  std::int64_t operator[](int axis) const { return values_[axis]; }
  std::int64_t& operator[](int axis) { return values_[axis]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + rank_; }
  bool operator==(const Dims& other) const = default;

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

/// A view of memory that someone else owns. Strides count elements, as in DLPack; by default they are row-major.
/// It is host memory unless `on` says otherwise. Operators check views, so that a bad one is an error on every PE.
template <class Void>
class BasicTensorView {
 public:
  BasicTensorView() = default;
  // It copies only the axes in use. Copying a whole `Dims` that was just built stalls on its stores, for 10 ns or more.
  BasicTensorView(Void* data, DType dtype, const Dims& shape, const Dims& strides)
      : data_(data), dtype_(dtype), shape_(std::span(shape)), strides_(std::span(strides)) {}
  BasicTensorView(Void* data, DType dtype, const Dims& shape) : BasicTensorView(data, dtype, shape, shape) {
    std::uint64_t stride = 1;  // Unsigned: an absurd shape wraps here, and the operator refuses it.
    for (int axis = rank() - 1; axis >= 0; stride *= static_cast<std::uint64_t>(shape[axis--])) {
      strides_[axis] = static_cast<std::int64_t>(stride);
    }
  }

  template <class T, DType kType = dtype_of<std::remove_const_t<T>>()>
  BasicTensorView(T* data, const Dims& shape) : BasicTensorView(data, kType, shape) {}
  template <class T, DType kType = dtype_of<std::remove_const_t<T>>()>
  BasicTensorView(T* data, const Dims& shape, const Dims& strides) : BasicTensorView(data, kType, shape, strides) {}

  /// One axis over a vector, a span, a symmetric array or the like.
  template <class Range, class T = std::remove_pointer_t<decltype(std::declval<Range&>().data())>,
            DType kType = dtype_of<std::remove_const_t<T>>()>
  requires std::is_convertible_v<T*, Void*> BasicTensorView(
      Range&& range)  // NOLINT(bugprone-forwarding-reference-overload): a view's data() has no type.
      : BasicTensorView(range.data(), kType, {static_cast<std::int64_t>(range.size())}) {
    if constexpr (requires { device_ = range.device(); }) device_ = range.device();
  }

  /// A writable view converts to a read-only one.
  template <class Other>
  requires std::is_convertible_v<Other*, Void*> BasicTensorView(const BasicTensorView<Other>& view)
      : BasicTensorView(view.data(), view.dtype(), view.shape(), view.strides()) {
    device_ = view.device();
  }

  Void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  int rank() const { return shape_.rank(); }
  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  std::int64_t size(int axis) const { return shape_[axis]; }
  std::int64_t stride(int axis) const { return strides_[axis]; }

  /// The same view, of memory that is on `device`. Nothing moves.
  BasicTensorView on(Device device) const {
    BasicTensorView view = *this;
    view.device_ = device;
    return view;
  }

  /// The same elements with the last two axes swapped.
  BasicTensorView transposed() const {
    BasicTensorView view = *this;
    if (const int last = rank() - 1; last > 0) {
      std::swap(view.shape_[last - 1], view.shape_[last]);
      std::swap(view.strides_[last - 1], view.strides_[last]);
    }
    return view;
  }

 private:
  Void* data_ = nullptr;
  DType dtype_ = DType::kFloat32;
  Device device_;
  Dims shape_;
  Dims strides_;
};

using TensorView = BasicTensorView<void>;
using ConstTensorView = BasicTensorView<const void>;

/// Rows [first, first + count).
struct RowRange {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

}  // namespace symfuse
