#pragma once

// Where the parts of a `Stage` begin, as a `Wiring` counts its bits.

#include "kernels/formats/coding.h"

namespace symfuse::detail::stage_bits {

constexpr int code(int input) { return 8 * input; }
constexpr int index(int entry) { return 16 * entry; }
constexpr int sign(int input) { return 8 * Stage::kSignsAt + input; }

struct Factors {
  int shared;

  constexpr int operator[](int group) const { return shared + 32 * (1 + group); }
};

inline constexpr Factors kScales{8 * offsetof(Stage, scales)};
inline constexpr Factors kOffsets{8 * offsetof(Stage, offsets)};

}  // namespace symfuse::detail::stage_bits
