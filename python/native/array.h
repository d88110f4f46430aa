#pragma once

#include <cstddef>
#include <span>

#include "binding.h"

namespace symfuse::python {

/// A NumPy array or a PyTorch tensor, seen as a `TensorView` for the length of one call. None is an absent view.
///
/// Where the library cannot take the array's strides, the view is of a copy, which `finish` carries back to an output.
class Array {
 public:
  enum Role {
    kInput,   ///< In grad mode it must not need a gradient.
    kWeight,  ///< It may be a Parameter.
    kOutput,
  };

  Array(const char* name, nb::handle object, Role role = kInput);
  /// The same for an argument that may be None.
  static Array optional(const char* name, nb::handle object, Role role = kInput);

  /// `out`, or if that is None a new array of this one's kind, on its device. `shape` and `type` default to its own.
  Array result(nb::handle out, const std::optional<Dims>& shape = {}, std::optional<DType> type = {}) const;

  const char* name() const { return name_; }
  const TensorView& view() const { return view_; }
  int64_t count() const;
  /// The size of the first axis, or 1 for a scalar.
  int64_t length() const { return view_.rank() == 0 ? 1 : view_.size(0); }
  /// The axes after the first.
  std::span<const int64_t> row_shape() const;
  /// Elements for each index of the first axis.
  int64_t count_per_row() const;
  bool is_contiguous() const;
  /// PyTorch's current stream on the array's GPU.
  Stream stream() const;

  /// One contiguous axis.
  TensorView flat();
  std::span<std::byte> bytes();
  /// All axes but the last as one.
  TensorView matrix();
  /// `matrix`, with each row contiguous.
  TensorView rows();

  /// From now on the view is of a contiguous copy, which `finish` carries back to an output.
  void take_copy();

  /// What the view points into.
  nb::handle object() const { return copy_.is_valid() ? copy_ : object_; }
  /// Returns the array itself.
  nb::object finish() const;

 private:
  Array() = default;
  void read();
  void read_numpy();
  void read_torch();
  void describe_torch();
  TensorView reshaped(const Dims& shape, const Dims& strides) const;

  const char* name_ = "";
  nb::object object_;
  Role role_ = kInput;
  nb::object copy_;
  TensorView view_;
};

/// Refuses arrays of equal rank whose batch axes differ, which would otherwise pass as equally many rows.
void check_batch(const Array& first, const Array& second);

/// Bytes that `owner` keeps alive: a NumPy array on the host, and a tensor on a GPU.
nb::object wrap(void* data, int64_t bytes, Device device, nb::handle owner);

/// `shape` with `last` as its last size.
Dims with_last(Dims shape, int64_t last);

/// `shape` with `first` as its first size. A scalar counts as one row.
Dims with_first(Dims shape, int64_t first);

/// Numbers of rows, one for each of `pes`; or none for None.
std::vector<int64_t> row_counts(const char* name, nb::handle counts, int pes);

/// The rows of all PEs together, which each have `rows` unless there are `counts`.
int64_t total_rows(int64_t rows, const std::vector<int64_t>& counts, int pes);

/// A type by its name in NumPy and PyTorch.
DType dtype(std::string_view name, nb::handle value);

}  // namespace symfuse::python
