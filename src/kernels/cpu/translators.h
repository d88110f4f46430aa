#pragma once

// From codes that are stored more tightly than in planes to one line of a plane of 4 bits, which has two steps.
// coded_table.h has the layouts.

#include <type_traits>

#include "kernels/cpu/shuffles.h"

namespace symfuse::detail {
namespace {

template <class Isa>
SYMFUSE_INLINE typename Isa::U32 load_line(const std::byte* lines, int line, int vector) {
  return load<typename Isa::U32>(lines + (line * Isa::kPanelVectors + vector) * 4 * Isa::kLanes);
}

/// Picks four quads from 128 bytes. They lie `kStride` bytes apart, and the last ends with them.
template <int kStride>
constexpr int half_of_quad(int half) {
  return 56 - (3 - half / 8) * kStride / 2 + half % 8;
}

/// Spreads eight indices, with which a quad ends, so that each begins in its own 16 bits.
template <int kBits>
constexpr int byte_of_index(int byte) {
  return byte / 16 * 16 + (16 - kBits + byte % 16 / 2 * kBits / 8 + byte % 2) % 16;
}

template <class Isa, Codes kCodes>
class CodebookTranslator {
 public:
  using U32 = typename Isa::U32;

  static constexpr Codebook kBook = kind_of(kCodes).book;
  /// A small book is faster to look up 32 indices at a time, where there is an instruction for that.
  static constexpr bool kIsInRegisters = kBook.index_bits <= 9 && requires { typename Isa::Halves; };

  SYMFUSE_INLINE static U32 line(const std::byte* block, int line, int vector) {
    U32 codes = look_up(block, line * kEntries / 4, vector);
    if constexpr (kBook.inputs == 4) codes |= look_up(block, 2 * line + 1, vector) << 4;
    if constexpr (kBook.has_signs) codes |= load_line<Isa>(block, 0, vector) << (3 - line) & 0x88888888U;
    return codes;
  }

 private:
  static constexpr int kEntries = kBlockInputs / kBook.inputs;
  static constexpr int kColumns = Isa::kPanelVectors * Isa::kLanes;
  static constexpr int kIndicesAt = kBook.has_signs ? 4 * kColumns : 0;

  /// Each quad gets the indices of two entries for its four columns. The compiler keeps the result for the other one.
  SYMFUSE_INLINE static U32 look_up(const std::byte* block, int entry, int vector) requires kIsInRegisters {
    using Halves = typename Isa::Halves;
    constexpr int kBits = kBook.index_bits;
    constexpr int kStride = kEntries * kBits / 2;
    // The loads end with the last of the indices, and so stay within the block.
    const std::byte* const end = block + (kIndicesAt + (4 * vector + 3) * kStride + (entry / 2 + 1) * kBits);
    const U32 quads = shuffle<std::uint16_t, half_of_quad<kStride>>(load<U32>(end - 128), load<U32>(end - 64));
    const U32 words = shuffle<std::uint8_t, byte_of_index<kBits>>(quads, quads);
    const Halves indices = bits_as<Halves>(words) >> (lane_numbers<Halves>() * kBits & 7);
    const Halves found = Isa::template look_up_halves<1 << kBits>(kBook.halves, indices);
    return bits_as<U32>(interleave<std::uint16_t>(found, found >> 16 / kBook.inputs, entry % 2)) &
           (kBook.inputs == 8 ? 0x33333333U : 0x0f0f0f0fU);
  }

  /// Lane by lane: on Zen 3, a gather takes 1.7 times as long. Loads are the limit, so one brings four indices.
  SYMFUSE_INLINE static U32 look_up(const std::byte* block, int entry, int vector) requires(!kIsInRegisters) {
    using Word = std::conditional_t<kBook.index_bits == 8, std::uint32_t, std::uint64_t>;
    constexpr int kLastWord = kColumns * kEntries * kBook.index_bits / 8 - sizeof(Word);
    const std::byte* const indices = block + kIndicesAt;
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
