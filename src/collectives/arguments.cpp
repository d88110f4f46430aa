#include "collectives/arguments.h"

#include <algorithm>
#include <array>

#include "base/errors.h"

namespace symfuse::detail {

void Parts::assign(std::string_view name, int64_t bytes, DType type, std::span<const int64_t> counts, int pes) {
  const int64_t size = size_of(type);
  if (counts.empty()) {
    offsets_.clear();
    longest_ = bytes / (pes * size) * size;
    if (longest_ * pes == bytes) return;
    fail(ErrorCode::kInvalidArgument, "{} has {} elements, which {} PEs cannot share equally", name, bytes / size, pes);
  }
  const int64_t total = bytes / size;
  require(std::ssize(counts) == pes, "there are {} counts for {}, expected {}", counts.size(), name, pes);
  offsets_.assign(pes + 1, 0);
  longest_ = 0;
  for (int rank = 0; rank < pes; ++rank) {
    const int64_t count = counts[rank];
    require(count >= 0 && count <= total - offsets_[rank] / size,
            "the count {} for PE {} does not fit {}, which has {} elements", count, rank, name, total);
    offsets_[rank + 1] = offsets_[rank] + count * size;
    longest_ = std::max(longest_, count * size);
  }
  check_length(name, bytes, offsets_.back(), type);
}

void check_length(std::string_view name, int64_t bytes, int64_t expected, DType type) {
  if (bytes == expected) return;
  fail(ErrorCode::kInvalidArgument, "{} has {} elements, expected {}", name, bytes / size_of(type),
       expected / size_of(type));
}

void check_root(int root, int pes) {
  require(root >= 0 && root < pes, "the root {} is out of range in a team of {}", root, pes);
}

std::string_view name_of(ReduceOp op) {
  constexpr std::array<std::string_view, 4> kNames = {"sum", "product", "min", "max"};
  const auto index = static_cast<std::size_t>(op);
  require(index < kNames.size(), "{} is not a reduction", static_cast<int>(op));
  return kNames[index];
}

}  // namespace symfuse::detail
