// The codebooks, in the form that kernels look them up in.

#include <cstddef>

#include "kernels/formats/codebook_entries.h"
#include "kernels/formats/coding.h"

namespace symfuse::detail {
namespace {

/// An entry has the codes of `kInputs` in 16 bits. A second copy, if there is room for one, has each code 4 higher.
template <int kInputs, std::size_t kSize, std::size_t kGiven>
constexpr Book<kSize> spread(const std::uint16_t (&entries)[kGiven]) {
  constexpr int kBits = 16 / kInputs;
  Book<kSize> book{};
  for (std::size_t index = 0; index < kSize; ++index) {
    for (int i = 0; i < kInputs; ++i) {
      const std::uint32_t code = (entries[index % kGiven] >> i * kBits & ((1U << kBits) - 1)) + index / kGiven * 4;
      book.entries[index] |= code << (i % 4 * 8 + i / 4 * 4);
    }
  }
  return book;
}

template <int kInputs, std::size_t kSize>
constexpr ShortBook<kSize> short_book(const std::uint16_t (&entries)[kSize]) {
  ShortBook<kSize> book{spread<kInputs, kSize>(entries), {}};
  for (std::size_t index = 0; index < kSize; ++index)
    book.halves[index] = book.entries[index] | book.entries[index] >> 16 << 16 / kInputs;
  return book;
}

}  // namespace

constinit const Book<4096> kIq1Book = spread<8, 4096>(kIq1Entries);
constinit const ShortBook<256> kIq2XxsBook = short_book<8>(kIq2XxsEntries);
constinit const ShortBook<512> kIq2XsBook = short_book<8>(kIq2XsEntries);
constinit const Book<1024> kIq2SBook = spread<8, 1024>(kIq2SEntries);
constinit const ShortBook<256> kIq3XxsBook = short_book<4>(kIq3XxsEntries);
constinit const ShortBook<512> kIq3SBook = short_book<4>(kIq3SEntries);

}  // namespace symfuse::detail
