#pragma once

// Up to five trits fit a byte, as the first digits in base 3 of the fraction byte / 256. Here each of `kCount`
// fractions has one trit of each of `kTrits` runs.

#include <cstdint>

namespace symfuse::detail {

template <int kCount, int kTrits>
void fold_trits(std::uint8_t* __restrict fractions, const std::uint8_t* __restrict runs) {
  for (int i = 0; i < kCount; ++i) {
    std::uint8_t digits = 0;
    for (int run = 0; run < 5; ++run) digits = 3 * digits + (run < kTrits ? runs[run * kCount + i] : 0);
    fractions[i] = static_cast<std::uint16_t>(256 * digits + 242) / 243;
  }
}

template <int kCount, int kTrits>
void spread_trits(std::uint8_t* __restrict runs, const std::uint8_t* __restrict fractions) {
  for (int i = 0; i < kCount; ++i) {
    std::uint8_t rest = fractions[i];
    for (int run = 0; run < kTrits; ++run, rest *= 3) runs[run * kCount + i] = (rest > 85) + (rest > 170);
  }
}

}  // namespace symfuse::detail
