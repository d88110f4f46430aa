#include "ops/checks.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "base/errors.h"
#include "kernels/cpu/kernel_table.h"
#include "kernels/formats/format.h"
#include "runtime/gpu/devices.h"

namespace symfuse::detail {
namespace {

/// The rows of a matrix in rising order, as numbers.
struct RowsInMemory {
  explicit RowsInMemory(const ConstTensorView& view)
      : count(view.stride(0) == 0 ? 1 : view.size(0)),
        stride(std::max<int64_t>(1, std::abs(view.stride(0)) * size_of(view.dtype()))),
        bytes(view.size(1) * size_of(view.dtype())),
        first(reinterpret_cast<std::intptr_t>(row_of(view, view.stride(0) < 0 ? count - 1 : 0))) {}

  bool touch(Range other) const {
    const int64_t ended = other.first < first + bytes ? 0 : (other.first - first - bytes) / stride + 1;
    return ended < count && first + ended * stride < other.end();
  }

  int64_t count;
  int64_t stride;
  int64_t bytes;
  int64_t first;
};

}  // namespace

void check_width(std::string_view name, int64_t width) {
  require(width >= 1 && width <= kMaxWidth, "{} is {}, expected 1 to {}", name, width, kMaxWidth);
}

void check_rows(std::string_view name, const ConstTensorView& view, DType type, const Dims& shape, Device device) {
  check_shape(name, view, shape);
  check_dtype(name, view, type);
  check_rows_contiguous(name, view);
  check_resident(name, view, device);
}

void check_apart(std::string_view name, const ConstTensorView& view, std::string_view other_name,
                 const ConstTensorView& other) {
  if (view.size(0) == 0 || other.size(0) == 0) return;
  const RowsInMemory rows(view);
  const RowsInMemory others(other);
  if (!others.touch({rows.first, (rows.count - 1) * rows.stride + rows.bytes})) return;
  for (int64_t row = 0; row < rows.count; ++row) {
    require(!others.touch({rows.first + row * rows.stride, rows.bytes}), "{} and {} share memory, and must not overlap",
            name, other_name);
  }
}

void check_groups_of_slice(std::string_view name, const Weight& weight, Range rows) {
  const int64_t group = weight.group_outputs;
  require(group <= 0 || rows.first % group == 0 || rows.first / group >= (rows.end() - 1) / group,
          "{}.group_outputs is {}, but this PE's rows begin at {}, inside a group: repeat the scales for groups of {}",
          name, group, rows.first, std::gcd(group, kColumnStep));
}

void check_on_host(const Weight& weight, std::string_view user) {
  for_each_view(weight, [&](std::string_view /*part*/, const ConstTensorView& view) {
    require(view.device().is_cpu(), "the weight is on {}, and {} runs only on CPUs", to_string(view.device()), user);
  });
}

}  // namespace symfuse::detail
