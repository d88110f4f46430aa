#include "ops/slicing/lanes.h"

#include <cstring>

#include "base/tensors.h"

namespace symfuse::detail {

void Lanes::offer(int reader, Range rows) const {
  const Address first = address_of(circle_.me(), rows.first);
  const int64_t bytes = circle_.mapped(reader, first) != nullptr ? 0 : rows.count * stride_;
  circle_.signal(channel_, reader, first, std::span(first.local(), bytes));
}

const std::byte* Lanes::row_from(int writer, int64_t row) const {
  const std::byte* const there = circle_.mapped(writer, address_of(writer, row));
  return there != nullptr ? there : address_of(writer, row).local();
}

void Lanes::join(const TensorView& out, Range writers, FunctionRef<Range(int)> slice, int64_t first_row,
                 int64_t offset) const {
  const int64_t size = size_of(out.dtype());
  const auto count = static_cast<int>(writers.count);
  const auto copy = [&](Range rows, Range columns, std::byte* /*scratch*/) {
    const Traced traced(circle_.call().tracer(), Activity::kTransfer, "join slices");
    for (int index = 0; index < count; ++index) {
      const Range own = slice(index);
      const Range piece = own.within(columns);
      if (piece.count == 0) continue;
      const std::byte* from = row_from(static_cast<int>(writers.first) + index, first_row + rows.first) + offset +
                              (piece.first - own.first) * size;
      for (int64_t row = rows.first; row < rows.end(); ++row, from += stride_)
        std::memcpy(row_of(out, row) + piece.first * size, from, piece.count * size);
    }
  };
  circle_.call().job().pool().parallel_tiles(out.size(0), out.size(1), 16 * kKiB / size, copy);
}

}  // namespace symfuse::detail
