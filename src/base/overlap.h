#pragma once

// The one check that an operator's outputs share no memory with each other, or with its inputs.

#include <array>
#include <initializer_list>
#include <string_view>

#include "base/arithmetic.h"
#include "symfuse/tensor.h"

namespace symfuse::detail {

/// The bytes of an argument, exactly: views may interleave, as two sets of columns of one matrix do.
class Footprint {
 public:
  /// The view has passed `check_view`, or was left out.
  template <class Void>
  Footprint(std::string_view name, const BasicTensorView<Void>& view)
      : Footprint(name, view.data(), size_of(view.dtype()), view.shape(), view.strides()) {}

  std::string_view name() const { return name_; }

  bool overlaps(const Footprint& other) const;
  /// Whether each step along an axis clears all the axes with shorter steps. No two elements then share memory.
  bool is_nested() const { return is_nested_; }

 private:
  struct Axis {
    int64_t count;
    int64_t stride;  ///< In bytes, and positive.
    int64_t extent;  ///< From the first byte to the last, of this axis and those within it.
  };

  Footprint(std::string_view name, const void* data, int64_t element_size, const Dims& shape, const Dims& strides);

  // These take the part that begins at the address `first`, and has the innermost `rank` axes.
  int64_t extent(int rank) const { return rank == 0 ? run_ : axes_[rank - 1].extent; }
  bool touches(int64_t first, int rank, Range bytes) const;
  bool touches(int64_t first, int rank, const Footprint& other) const;

  std::string_view name_;
  int64_t first_ = 0;
  int64_t run_ = 0;                        ///< The contiguous bytes that the axes repeat. 0 if there are none.
  std::array<Axis, Dims::kMaxRank> axes_;  ///< By rising stride.
  int rank_ = 0;
  bool is_nested_ = true;
};

/// Throws if an output overlaps itself, another output or an input.
void check_apart(std::initializer_list<Footprint> outputs, std::initializer_list<Footprint> inputs);

}  // namespace symfuse::detail
