#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "base/pages.h"
#include "runtime/collective.h"
#include "symfuse/tensor.h"

namespace symfuse::detail {

/// The bytes of a view, which must be contiguous.
std::span<const std::byte> flat_input(std::string_view name, const ConstTensorView& view);

/// The same for the view called "out", whose type must be `type`.
std::span<std::byte> flat_output(const TensorView& view, DType type);

/// An array cut into one part for each PE, in bytes.
class Parts {
 public:
  /// Checks `counts` against the array `name`, of `bytes`. Without counts the parts are equal.
  void assign(std::string_view name, int64_t bytes, DType type, std::span<const int64_t> counts, int pes);

  Range operator[](int rank) const { return {offsets_[rank], offsets_[rank + 1] - offsets_[rank]}; }
  int64_t longest() const { return longest_; }

 private:
  std::vector<int64_t> offsets_;
  int64_t longest_ = 0;
};

/// Checks that the array `name`, of `bytes`, is `expected` bytes long.
void check_length(std::string_view name, int64_t bytes, int64_t expected, DType type);

void check_root(int root, int pes);
std::string_view name_of(ReduceOp op);

/// What a team's collectives reuse from call to call.
struct CollectiveBuffers {
  /// `in`, or a copy of it if it overlaps `out` in any way but the one that the algorithm allows for: `in_place`.
  std::span<const std::byte> separate(std::span<const std::byte> in, std::span<const std::byte> out, bool in_place);

  Parts sent;
  Parts received;
  std::vector<Range> pieces;  ///< [source][reader], for an uneven all-to-all.
  Pages copy;
};

}  // namespace symfuse::detail
