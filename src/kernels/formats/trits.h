#pragma once

// Up to five trits fit a byte, as the first digits in base 3 of the fraction byte / 256. Here they lie `stride` apart.

#include "base/arithmetic.h"

namespace symfuse::detail {

template <int kTrits>
std::uint8_t fraction_of(const std::uint8_t* trits, int64_t stride) {
  unsigned digits = 0;
  for (int i = 0; i < 5; ++i) digits = 3 * digits + (i < kTrits ? trits[i * stride] : 0);
  return (256 * digits + 242) / 243;
}

template <int kTrits>
void spread_trits(std::uint8_t* trits, int64_t stride, std::uint8_t fraction) {
  for (int i = 0; i < kTrits; ++i, fraction *= 3) trits[i * stride] = 3 * fraction >> 8;
}

}  // namespace symfuse::detail
