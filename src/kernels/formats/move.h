#pragma once

// The plain data of a `Wiring`, which kernels include.

#include <cstdint>

namespace symfuse::detail {

/// The bits of `mask` in an output are those of the input word `from`, once that is rotated to the left.
struct Move {
  std::uint32_t mask;
  std::uint16_t from;
  std::uint16_t rotation;
};

/// An output: the exclusive or of a constant and some moves.
struct WiredWord {
  std::uint32_t constant;
  const Move* begin;
  const Move* end;
};

}  // namespace symfuse::detail
