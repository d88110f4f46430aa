#pragma once

#include <cstddef>
#include <span>

#include "base/arithmetic.h"
#include "base/function_ref.h"

namespace symfuse::detail {

/// Who reads which bytes of whose input. Every PE passes the same one.
struct Flow {
  FunctionRef<Range(int source, int reader)> piece;
  int64_t longest;  ///< Of all pieces.
  /// Whether all readers of a source read the same piece, which then is staged once.
  bool shared;
};

/// The next stretch of what this PE reads: `parts[source]` starts `offset` bytes into that source's piece, and is empty
/// past its end. Several threads may consume different stretches at once.
using Consume = FunctionRef<void(int64_t offset, std::span<const std::span<const std::byte>> parts)>;

/// Where in the output a source's piece belongs.
using PlaceOf = FunctionRef<int64_t(int source)>;

/// Stretches are multiples of this, so none splits an element.
inline constexpr int64_t kLargestElement = 8;

}  // namespace symfuse::detail
