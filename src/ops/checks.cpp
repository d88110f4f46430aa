#include "ops/checks.h"

#include <numeric>

#include "base/errors.h"
#include "kernels/cpu/kernel_table.h"
#include "kernels/formats/format.h"
#include "runtime/gpu/devices.h"

namespace symfuse::detail {

void check_width(std::string_view name, int64_t width) {
  require(width >= 1 && width <= kMaxWidth, "{} is {}, expected 1 to {}", name, width, kMaxWidth);
}

void check_rows(std::string_view name, const ConstTensorView& view, DType type, const Dims& shape, Device device) {
  check_shape(name, view, shape);
  check_dtype(name, view, type);
  check_rows_contiguous(name, view);
  check_resident(name, view, device);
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
