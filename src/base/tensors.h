#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "base/arithmetic.h"
#include "symfuse/tensor.h"

namespace symfuse::detail {

/// Whether kernels compute on `type`: fp32, fp16 or bf16.
constexpr bool is_compute_float(DType type) {
  return type == DType::kFloat32 || type == DType::kFloat16 || type == DType::kBFloat16;
}

/// Whether an optional view was passed.
inline bool is_given(const ConstTensorView& view) { return view.rank() > 0 || view.data() != nullptr; }

/// "[2, 3]".
std::string to_string(const Dims& dims);

/// "cpu" or "cuda:1".
std::string to_string(Device device);

/// Checks that `view` has `rank` axes of sound sizes, and an aligned pointer unless it is empty.
void check_view(std::string_view name, const ConstTensorView& view, int rank);

/// `check_view`, and that the shape is `shape`.
void check_shape(std::string_view name, const ConstTensorView& view, const Dims& shape);

void check_dtype(std::string_view name, const ConstTensorView& view, DType type);
/// Checks that `view` is on `device`, unless it was left out.
void check_device(std::string_view name, const ConstTensorView& view, Device device);
void check_compute_float(std::string_view name, DType type);

/// The bytes of a view, which must be contiguous.
std::span<const std::byte> flat_input(std::string_view name, const ConstTensorView& view);

/// Checks that each row of a matrix is contiguous.
void check_rows_contiguous(std::string_view name, const ConstTensorView& view);

/// Where entry `index` of the first axis starts.
template <class Void>
auto* row_of(const BasicTensorView<Void>& view, int64_t index) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(view.data()) + index * view.stride(0) * size_of(view.dtype());
}

/// These rows of a matrix.
template <class Void>
BasicTensorView<Void> rows_of(const BasicTensorView<Void>& view, Range rows) {
  const bool empty = rows.count == 0 || view.size(1) == 0;
  return {empty ? view.data() : row_of(view, rows.first), view.dtype(), {rows.count, view.size(1)}, view.strides()};
}

/// Copies between matrices of one shape and type, of at most 4 bytes, with any strides.
void copy_matrix(const TensorView& dest, const ConstTensorView& source);

/// Element `offset` of an fp32, fp16 or bf16 array.
inline float load_float(const void* data, DType type, int64_t offset) {
  if (type == DType::kFloat32) return static_cast<const float*>(data)[offset];
  if (type == DType::kFloat16) return static_cast<float>(static_cast<const Float16*>(data)[offset]);
  return static_cast<float>(static_cast<const BFloat16*>(data)[offset]);
}

}  // namespace symfuse::detail
