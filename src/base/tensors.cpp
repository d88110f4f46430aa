#include "base/tensors.h"

#include <algorithm>
#include <cstring>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

/// In square tiles, so that a transposition uses up the cache lines on both sides.
template <class T>
void copy_elements(const TensorView& dest, const ConstTensorView& source) {
  constexpr int64_t kTile = 32;
  const Range columns{0, dest.size(1)};
  const int64_t to_step = dest.stride(1);
  const int64_t from_step = source.stride(1);
  for (int64_t top = 0; top < dest.size(0); top += kTile) {
    for (int64_t left = 0; left < columns.count; left += kTile) {
      const Range part = columns.part(left, kTile);
      for (int64_t row = top; row < std::min(top + kTile, dest.size(0)); ++row) {
        T* to = static_cast<T*>(dest.data()) + row * dest.stride(0);
        const T* from = static_cast<const T*>(source.data()) + row * source.stride(0);
        for (int64_t i = part.first; i < part.end(); ++i)
          std::memcpy(to + i * to_step, from + i * from_step, sizeof(T));
      }
    }
  }
}

}  // namespace

void copy_matrix(const TensorView& dest, const ConstTensorView& source) {
  const int64_t size = size_of(dest.dtype());
  if (dest.stride(1) == 1 && source.stride(1) == 1 && dest.size(1) > 0) {
    for (int64_t row = 0; row < dest.size(0); ++row)
      std::memcpy(row_of(dest, row), row_of(source, row), dest.size(1) * size);
  } else if (size == 1) {
    copy_elements<std::uint8_t>(dest, source);
  } else {
    size == 2 ? copy_elements<std::uint16_t>(dest, source) : copy_elements<std::uint32_t>(dest, source);
  }
}

std::string to_string(const Dims& dims) {
  std::string text;
  for (const int64_t value : dims) text += fmt::format("{}{}", text.empty() ? "" : ", ", value);
  return fmt::format("[{}]", text);
}

std::string to_string(Device device) {
  return device.is_cpu() ? "cpu"
                         : fmt::format("{}:{}", device.type == DeviceType::kCuda ? "cuda" : "unknown", device.index);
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
  if ((reinterpret_cast<std::uintptr_t>(view.data()) & (element_size - 1)) != 0) {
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

void check_device(std::string_view name, const ConstTensorView& view, Device device) {
  if (view.device() == device || !is_given(view)) return;
  fail(ErrorCode::kInvalidArgument, "{} is on {}, expected {}", name, to_string(view.device()), to_string(device));
}

void check_compute_float(std::string_view name, DType type) {
  require(is_compute_float(type), "{} is {}, expected fp32, fp16 or bf16", name, name_of(type));
}

std::span<const std::byte> flat_input(std::string_view name, const ConstTensorView& view) {
  check_view(name, view, view.rank());
  int64_t count = 1;
  bool contiguous = true;
  for (int axis = view.rank() - 1; axis >= 0; --axis) {
    contiguous = contiguous && (view.size(axis) == 1 || view.stride(axis) == count);
    count *= view.size(axis);
  }
  if (!contiguous && count > 0) {
    fail(ErrorCode::kInvalidArgument, "{} has shape {} and strides {}, but must be contiguous", name,
         to_string(view.shape()), to_string(view.strides()));
  }
  return {static_cast<const std::byte*>(view.data()), static_cast<std::size_t>(count * size_of(view.dtype()))};
}

void check_rows_contiguous(std::string_view name, const ConstTensorView& view) {
  require(view.stride(1) == 1 || view.size(1) <= 1 || view.size(0) == 0,
          "{} has a stride of {} along its rows, which must be contiguous", name, view.stride(1));
}

}  // namespace symfuse::detail
