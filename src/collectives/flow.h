#pragma once

#include <cstddef>
#include <span>

#include "base/arithmetic.h"
#include "base/function_ref.h"
#include "runtime/signature.h"

namespace symfuse::detail {

/// Who reads which bytes of whose input. Every PE passes the same one.
struct Flow {
  FunctionRef<Range(int source, int reader)> piece;
  int64_t longest;  ///< Of all pieces.
  /// Whether all readers of a source read the same piece, which then is staged once.
  bool shared;
  /// Whether all pieces are as long as each other, and lie in every output in the order of their sources.
  bool even = false;
};

/// How every PE's input divides among its readers, where the arguments alone say so. It lives as long as the call.
struct Division {
  PartFor part;
  int64_t longest;  ///< Of the parts.
};

/// What becomes of a PE's input while the call runs.
enum class Fate {
  kKept,
  kReduced,      ///< Results replace bytes of it that no peer still has to read.
  kOverwritten,  ///< Results replace bytes that its peers read.
};

inline std::span<const std::byte> bytes_of(const std::byte* data, Range range) {
  return {data + range.first, static_cast<std::size_t>(range.count)};
}

/// Some of what this PE reads from a source. It is empty past the end of that source's piece.
using PartFrom = FunctionRef<std::span<const std::byte>(int source)>;

/// Takes the parts that start `offset` bytes into each source's piece. Several threads may call it at once, for
/// different stretches.
using Consume = FunctionRef<void(int64_t offset, PartFrom parts)>;

/// Where in the output a source's piece belongs.
using PlaceOf = FunctionRef<int64_t(int source)>;

/// Stretches are multiples of this, so none splits an element.
inline constexpr int64_t kLargestElement = 8;

}  // namespace symfuse::detail
