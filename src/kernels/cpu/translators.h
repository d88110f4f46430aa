#pragma once

// From codes that are stored more tightly than in planes to one line of a plane of 4 bits, which has two steps.
// coded_table.h has the layouts.

#include <type_traits>

#include "kernels/cpu/simd.h"

namespace symfuse::detail {
namespace {

template <class Isa>
SYMFUSE_INLINE typename Isa::U32 load_line(const std::byte* lines, int line, int vector) {
  return load<typename Isa::U32>(lines + (line * Isa::kPanelVectors + vector) * 4 * Isa::kLanes);
}

template <class Isa, Codes kCodes>
class CodebookTranslator {
 public:
  using U32 = typename Isa::U32;

  SYMFUSE_INLINE static U32 line(const std::byte* block, int line, int vector) {
    U32 codes = look_up(block, line * kEntries / 4, vector);
    if constexpr (kBook.inputs == 4) codes |= look_up(block, 2 * line + 1, vector) << 4;
    if constexpr (kBook.has_signs) codes |= load_line<Isa>(block, 0, vector) << (3 - line) & 0x88888888U;
    return codes;
  }

 private:
  static constexpr Codebook kBook = kind_of(kCodes).book;
  static constexpr int kEntries = kBlockInputs / kBook.inputs;

  /// Lane by lane: on Zen 3, a gather takes 1.7 times as long. Loads are the limit, so one brings four indices.
  SYMFUSE_INLINE static U32 look_up(const std::byte* block, int entry, int vector) {
    using Word = std::conditional_t<kBook.index_bits == 8, std::uint32_t, std::uint64_t>;
    constexpr int kColumns = Isa::kPanelVectors * Isa::kLanes;
    constexpr int kLastWord = kColumns * kEntries * kBook.index_bits / 8 - sizeof(Word);
    const std::byte* const indices = block + (kBook.has_signs ? 4 * kColumns : 0);
    return Isa::assemble([=](int lane) __attribute__((always_inline)) {
      const int first_bit = ((vector * Isa::kLanes + lane) / 4 * kEntries + entry) * 4 * kBook.index_bits;
      const int byte = min(first_bit / 8, kLastWord);
      const int shift = first_bit - 8 * byte + lane % 4 * kBook.index_bits;
      return kBook.entries + (std::uint64_t{load<Word>(indices + byte)} >> shift & ((1U << kBook.index_bits) - 1));
    });
  }
};

template <class Isa>
class TritTranslator {
 public:
  using U32 = typename Isa::U32;

  SYMFUSE_INLINE static U32 line(const std::byte* block, int line, int vector) {
    constexpr Table kPairs = {0x00, 0x10, 0x20, 0x01, 0x11, 0x21, 0x02, 0x12, 0x22};
    if (line < 2) return Isa::look_up(kPairs, digits(block, vector, line == 0 ? 1 : 9, 9));
    const U32 first = line == 2 ? digits(block, vector, 81, 3) : late_step(block, 1, vector);
    return first | late_step(block, line == 2 ? 0 : 2, vector) << 4;
  }

 private:
  /// The first digit in `base` of what is left of each fraction, once it has been multiplied by `skipped`.
  SYMFUSE_INLINE static U32 digits(const std::byte* block, int vector, std::uint16_t skipped, std::uint16_t base) {
    const auto pairs = bits_as<Vector<std::uint16_t, 2 * Isa::kLanes>>(load_line<Isa>(block, 0, vector));
    return bits_as<U32>((pairs * skipped & 255) * base >> 8 | (((pairs >> 8) * skipped & 255) * base & 0xff00));
  }

  SYMFUSE_INLINE static U32 late_step(const std::byte* block, int index, int vector) {
    const int64_t first = ((4 + index) * Isa::kPanelVectors + vector) * Isa::kLanes;
    U32 codes = bits_as<U32>(Isa::from_int8(load<typename Isa::I8>(block + first))) & 255;
    codes |= codes << 12;
    return (codes | codes << 6) & 0x03030303U;
  }
};

}  // namespace
}  // namespace symfuse::detail
