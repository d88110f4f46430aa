#include "base/tensors.h"

#include <algorithm>
#include <cstdlib>

#include "base/errors.h"

namespace symfuse::detail {

std::string to_string(const Dims& dims) {
  std::string text;
  for (const int64_t value : dims) text += fmt::format("{}{}", text.empty() ? "" : ", ", value);
  return "[" + text + "]";
}

void check_view(std::string_view name, const ConstTensorView& view, int rank) {
  const auto refuse = [&](std::string_view problem) {
    fail(ErrorCode::kInvalidArgument, "{} has shape {}: {}", name, to_string(view.shape()), problem);
  };
  if (view.rank() != rank) refuse(fmt::format("expected {} axes", rank));
  if (view.strides().rank() != rank) refuse(fmt::format("its strides are {}", to_string(view.strides())));
  const int64_t element_size = size_of(view.dtype());
  int64_t bytes = element_size;
  for (const int64_t size : view.shape()) {
    if (size < 0) refuse("a size cannot be negative");
    if (__builtin_mul_overflow(bytes, size, &bytes)) refuse("its size in bytes overflows 64 bits");
  }
  if (bytes == 0) return;
  if (view.data() == nullptr) refuse("its pointer is null");
  if (reinterpret_cast<std::uintptr_t>(view.data()) % element_size != 0) {
    refuse(fmt::format("its pointer is not aligned to {} bytes", element_size));
  }
}

void check_shape(std::string_view name, const ConstTensorView& view, const Dims& shape) {
  if (view.shape() != shape) {
    fail(ErrorCode::kInvalidArgument, "{} has shape {}, expected {}", name, to_string(view.shape()), to_string(shape));
  }
  check_view(name, view, shape.rank());
}

void check_dtype(std::string_view name, const ConstTensorView& view, DType type) {
  require(view.dtype() == type, "{} is {}, expected {}", name, name_of(view.dtype()), name_of(type));
}

void check_compute_float(std::string_view name, DType type) {
  require(is_compute_float(type), "{} is {}, expected fp32, fp16 or bf16", name, name_of(type));
}

void check_rows_contiguous(std::string_view name, const ConstTensorView& view) {
  require(view.stride(1) == 1 || view.size(1) <= 1 || view.size(0) == 0,
          "{} has a stride of {} along its rows, which must be contiguous", name, view.stride(1));
}

void check_rows_disjoint(std::string_view name, const ConstTensorView& view) {
  require(view.size(0) <= 1 || std::abs(view.stride(0)) >= view.size(1),
          "the rows of {} overlap: they have {} elements and start {} apart", name, view.size(1), view.stride(0));
}

}  // namespace symfuse::detail
