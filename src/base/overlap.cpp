#include "base/overlap.h"

#include <algorithm>
#include <cstdlib>

#include "base/errors.h"

namespace symfuse::detail {

Footprint::Footprint(std::string_view name, const void* data, int64_t element_size, const Dims& shape,
                     const Dims& strides)
    : name_(name), first_(reinterpret_cast<std::intptr_t>(data)) {
  if (data == nullptr || std::ranges::count(shape, 0) > 0) return;
  int sorted = 0;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    const int64_t stride = strides[axis] * element_size;
    if (stride < 0) first_ += (shape[axis] - 1) * stride;
    int place = sorted++;
    for (; place > 0 && axes_[place - 1].stride > std::abs(stride); --place) axes_[place] = axes_[place - 1];
    axes_[place] = {shape[axis], std::abs(stride), 0};
  }
  run_ = element_size;
  for (int index = 0; index < sorted; ++index) {
    Axis axis = axes_[index];
    is_nested_ = is_nested_ && axis.stride >= extent(rank_);
    axis.extent = (axis.count - 1) * axis.stride + extent(rank_);
    if (rank_ == 0 && axis.stride <= run_) {
      run_ = axis.extent;  // It leaves no gaps.
    } else {
      axes_[rank_++] = axis;
    }
  }
}

bool Footprint::touches(int64_t first, int rank, Range bytes) const {
  if (bytes.within({first, extent(rank)}).count == 0) return false;
  if (rank == 0) return true;
  const Axis& axis = axes_[rank - 1];
  const int64_t ended = ceil_div(std::max<int64_t>(0, bytes.first - first - extent(rank - 1) + 1), axis.stride);
  for (int64_t i = ended; i < axis.count && first + i * axis.stride < bytes.end(); ++i) {
    if (touches(first + i * axis.stride, rank - 1, bytes)) return true;
  }
  return false;
}

bool Footprint::touches(int64_t first, int rank, const Footprint& other) const {
  if (!other.touches(other.first_, other.rank_, Range{first, extent(rank)})) return false;
  if (rank == 0) return true;
  const Axis& axis = axes_[rank - 1];
  for (int64_t i = 0; i < axis.count; ++i) {
    if (touches(first + i * axis.stride, rank - 1, other)) return true;
  }
  return false;
}

bool Footprint::overlaps(const Footprint& other) const { return touches(first_, rank_, other); }

void check_apart(std::initializer_list<Footprint> outputs, std::initializer_list<Footprint> inputs) {
  for (const Footprint& output : outputs) {
    const auto check = [&](const Footprint& other) {
      require(!output.overlaps(other), "{} and {} share memory, and must not overlap", output.name(), other.name());
    };
    require(output.is_nested(), "the strides of {} make its elements overlap", output.name());
    std::for_each(&output + 1, outputs.end(), check);
    std::ranges::for_each(inputs, check);
  }
}

}  // namespace symfuse::detail
