#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/collective.h"
#include "symfuse/tensor.h"

namespace symfuse::detail {

/// An array cut into one part for each PE, in bytes.
class Parts {
 public:
  /// Checks `counts` against the array `name`, of `bytes`. Without counts the parts are equal.
  void assign(std::string_view name, int64_t bytes, DType type, std::span<const int64_t> counts, int pes);

  Range operator[](int rank) const {
    return offsets_.empty() ? Range{rank * longest_, longest_}
                            : Range{offsets_[rank], offsets_[rank + 1] - offsets_[rank]};
  }
  int64_t longest() const { return longest_; }

 private:
  std::vector<int64_t> offsets_;  ///< Empty for equal parts.
  int64_t longest_ = 0;
};

/// Checks that the array `name`, of `bytes`, is `expected` bytes long.
void check_length(std::string_view name, int64_t bytes, int64_t expected, DType type);

void check_root(int root, int pes);
std::string_view name_of(ReduceOp op);

/// What a team's collectives reuse from call to call.
struct CollectiveBuffers {
  Parts sent;
  Parts received;
  std::vector<Range> pieces;  ///< [source][reader], for an uneven all-to-all.
};

}  // namespace symfuse::detail
