#pragma once

// Moves `Stage`s into the lines that coded_table.h describes, or out of them if the lines are const. Four neighbouring
// columns move together, as one vector of words.

#include <array>
#include <bit>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/cpu/coded_table.h"
#include "kernels/formats/trits.h"

namespace symfuse::detail {

using FourStages = std::array<Stage, 4>;
using FourWords [[gnu::vector_size(16)]] = std::uint32_t;

/// Some lines, from one column on.
template <class Byte>
struct Lines {
  static constexpr bool kAreFilled = !std::is_const_v<Byte>;

  Byte* first;
  int64_t column;
  int64_t columns;

  Lines after(int64_t bytes_per_column) const { return {first + bytes_per_column * columns, column, columns}; }
  Lines beside(int64_t more) const { return {first, column + more, columns}; }

  /// In the run with this number, of `bytes_per_column` for each.
  template <class Value>
  void move(int64_t run, Value& value, int64_t bytes_per_column = sizeof(Value)) const {
    Byte* const place = first + (run * columns + column) * bytes_per_column;
    if constexpr (kAreFilled) {
      std::memcpy(place, &value, sizeof value);
    } else {
      std::memcpy(&value, place, sizeof value);
    }
  }
};

constexpr int bits_of(Factor type) {
  if (type == Factor::kNone) return 0;
  if (type == Factor::kFp32) return 32;
  if (type == Factor::kFp16 || type == Factor::kBf16) return 16;
  return type == Factor::kScaledNibbles || type == Factor::kOddNibbles ? 4 : 8;
}

/// For each column of a stage.
constexpr int64_t factor_bytes(Factor type, int64_t groups) {
  const int64_t bits = bits_of(type) * groups;
  return (is_shared(type) ? 2 : 0) + (bits_of(type) >= 16 ? bits / 8 : round_up(bits, 32) / 8);
}

inline void transpose(FourWords* four) {
  const FourWords low01 = __builtin_shufflevector(four[0], four[1], 0, 4, 1, 5);
  const FourWords high01 = __builtin_shufflevector(four[0], four[1], 2, 6, 3, 7);
  const FourWords low23 = __builtin_shufflevector(four[2], four[3], 0, 4, 1, 5);
  const FourWords high23 = __builtin_shufflevector(four[2], four[3], 2, 6, 3, 7);
  four[0] = __builtin_shufflevector(low01, low23, 0, 1, 4, 5);
  four[1] = __builtin_shufflevector(low01, low23, 2, 3, 6, 7);
  four[2] = __builtin_shufflevector(high01, high23, 0, 1, 4, 5);
  four[3] = __builtin_shufflevector(high01, high23, 2, 3, 6, 7);
}

/// Has `move(words)` move `kWords` words of each stage, from `offset` on, with a lane for each stage.
template <int kWords, class Byte, class Move>
void with_words(const Lines<Byte>& /*lines*/, FourStages& stages, std::size_t offset, Move move) {
  FourWords words[kWords] = {};
  const auto place = [&](int64_t word) {
    return reinterpret_cast<std::byte*>(&stages[word % 4]) + offset + word / 4 * 16;
  };
  if constexpr (Lines<Byte>::kAreFilled) {
    _Pragma("GCC unroll 16") for (int i = 0; i < kWords; ++i) std::memcpy(&words[i], place(i), sizeof(FourWords));
    _Pragma("GCC unroll 4") for (int i = 0; i < kWords; i += 4) transpose(words + i);
  }
  move(words);
  if constexpr (!Lines<Byte>::kAreFilled) {
    _Pragma("GCC unroll 4") for (int i = 0; i < kWords; i += 4) transpose(words + i);
    _Pragma("GCC unroll 16") for (int i = 0; i < kWords; ++i) std::memcpy(place(i), &words[i], sizeof(FourWords));
  }
}

/// As float products want their codes, and back.
template <bool kSplits>
FourWords reorder_halves(FourWords words) {
  using Halves [[gnu::vector_size(16)]] = std::uint16_t;
  const auto interleave = [](Halves halves) { return __builtin_shufflevector(halves, halves, 0, 4, 1, 5, 2, 6, 3, 7); };
  const Halves once = interleave(std::bit_cast<Halves>(words));  // Three times restore the order.
  return std::bit_cast<FourWords>(kSplits ? interleave(once) : once);
}

/// A line in which `kCount` of `values` each have the bits of `mask` from `position` on, `kBits` apart.
template <int kCount, int kBits, bool kIsSplit = false, class Byte>
void move_line(const Lines<Byte>& lines, int line, FourWords* values, int position, std::uint32_t mask) {
  FourWords word{};
  if constexpr (Lines<Byte>::kAreFilled) {
    _Pragma("GCC unroll 8") for (int i = 0; i < kCount; ++i) word |= (values[i] >> position & mask) << i * kBits;
    if (kIsSplit) word = reorder_halves<true>(word);
  }
  lines.move(line, word, 4);
  if constexpr (!Lines<Byte>::kAreFilled) {
    if (kIsSplit) word = reorder_halves<false>(word);
    _Pragma("GCC unroll 8") for (int i = 0; i < kCount; ++i) values[i] |= (word >> i * kBits & mask) << position;
  }
}

template <class Byte>
[[gnu::flatten]] void move_factors(Lines<Byte> lines, FourStages& stages, Stage::Factors Stage::*which, Factor type,
                                   int groups) {
  if (is_shared(type)) {
    for (int i = 0; i < 4; ++i) lines.beside(i).move(0, (stages[i].*which).shared);
    lines = lines.after(2);
  }
  const int bits = bits_of(type);
  for (int group = 0; bits >= 16 && group < groups; ++group) {
    _Pragma("GCC unroll 4") for (int i = 0; i < 4; ++i) {
      std::uint32_t& value = (stages[i].*which).bits[group];
      bits == 32 ? lines.beside(i).move(group, value)
                 : lines.beside(i).move(group, reinterpret_cast<std::byte(&)[2]>(value));
    }
  }
  const auto start =
      reinterpret_cast<std::byte*>((stages[0].*which).bits) - reinterpret_cast<std::byte*>(stages.data());
  for (int line = 0; bits < 16 && line * 32 < groups * bits; ++line) {
    const std::size_t offset = start + line * 32 / bits * sizeof(std::uint32_t);
    if (bits == 8)
      with_words<4>(lines, stages, offset, [&](FourWords* four) { move_line<4, 8>(lines, line, four, 0, 255); });
    if (bits == 4)
      with_words<8>(lines, stages, offset, [&](FourWords* eight) { move_line<8, 4>(lines, line, eight, 0, 15); });
  }
}

template <int kBits, int kPlaneBits, bool kIsSplit, class Byte>
void move_plane(const Lines<Byte>& lines, FourWords* steps) {
  constexpr int kBelow = kBits & -2 * kPlaneBits;
  constexpr int64_t kStepsPerLine = 8 / kPlaneBits;
  _Pragma("GCC unroll 8") for (int line = 0; line < (kBits & kPlaneBits); ++line) {
    move_line<kStepsPerLine, kPlaneBits, kIsSplit>(lines, kBelow + line, steps + line * kStepsPerLine, kBelow,
                                                   ((1U << kPlaneBits) - 1) * 0x01010101U);
  }
}

template <int kBits, bool kIsSplit, class Byte>
[[gnu::flatten]] void move_planes(Lines<Byte> lines, FourStages& stages, int64_t blocks) {
  for (int64_t block = 0; block < blocks; ++block, lines = lines.after(int64_t{4} * kBits)) {
    with_words<kBlockSteps>(lines, stages, block * kBlockInputs, [&](FourWords* steps) {
      move_plane<kBits, 8, kIsSplit>(lines, steps);
      move_plane<kBits, 4, kIsSplit>(lines, steps);
      move_plane<kBits, 2, kIsSplit>(lines, steps);
      move_plane<kBits, 1, kIsSplit>(lines, steps);
    });
  }
}

/// Of one column.
template <class Byte>
void move_block_of_trits(const Lines<Byte>& lines, std::uint8_t* codes) {
  constexpr bool kFills = Lines<Byte>::kAreFilled;
  std::array<std::uint8_t, 4> fractions{};
  for (int i = 0; kFills && i < 4; ++i) fractions[i] = fraction_of<5>(codes + i, 4);
  lines.move(0, fractions);
  for (int i = 0; !kFills && i < 4; ++i) spread_trits<5>(codes + i, 4, fractions[i]);
  for (int64_t step = 5; step < kBlockSteps; ++step) {
    std::uint8_t* const four = codes + 4 * step;
    std::uint8_t all = four[0] | four[1] << 2 | four[2] << 4 | four[3] << 6;
    lines.after(4).move(step - 5, all);
    for (int i = 0; !kFills && i < 4; ++i) four[i] = all >> 2 * i & 3;
  }
}

template <class Byte>
void move_trits(Lines<Byte> lines, FourStages& stages, int64_t blocks) {
  for (int64_t block = 0; block < blocks; ++block, lines = lines.after(7)) {
    for (int i = 0; i < 4; ++i) move_block_of_trits(lines.beside(i), stages[i].codes + block * kBlockInputs);
  }
}

/// Between the order of 32 inputs and that of a line of signs, in either direction.
inline FourWords reorder_signs(FourWords signs) {
  const auto swap = [&](int distance, std::uint32_t mask) {
    const FourWords differing = (signs ^ signs >> distance) & mask;
    signs ^= differing | differing << distance;
  };
  swap(7, 0x00aa00aa);
  swap(14, 0x0000cccc);
  return signs;
}

/// The indices of one block, which for four columns are whole bytes.
template <Codes kCodes, class Byte>
void move_block_of_indices(const Lines<Byte>& lines, FourStages& stages, int64_t block) {
  constexpr int kEntries = kBlockInputs / kind_of(kCodes).book.inputs;
  constexpr int kBits = kind_of(kCodes).book.index_bits;
  constexpr int kHighBits = kBits - 8;
  constexpr bool kFills = Lines<Byte>::kAreFilled;
  std::uint64_t run[4 * kEntries * kBits / 64 + 1] = {};
  Byte* const place = lines.first + lines.column * kEntries * kBits / 8;
  if constexpr (!kFills) std::memcpy(run, place, kEntries * kBits / 2);
  _Pragma("GCC unroll 32") for (int i = 0; i < 4 * kEntries; ++i) {
    const int64_t entry = block * kEntries + i / 4;
    std::uint8_t& low = stages[i % 4].codes[entry];
    std::uint8_t& high = stages[i % 4].codes[Stage::kHighBitsAt + entry * kHighBits / 8];
    const int word = i * kBits / 64;
    const int bit = i * kBits % 64;
    if constexpr (kFills) {
      const std::uint64_t index = low | (high >> entry * kHighBits % 8 & ((1 << kHighBits) - 1)) << 8;
      run[word] |= index << bit;
      if (bit + kBits > 64) run[word + 1] |= index >> (64 - bit);
    } else {
      const std::uint64_t index = run[word] >> bit | (bit + kBits > 64 ? run[word + 1] << (64 - bit) : 0);
      low = index;
      high |= (index >> 8 & ((1 << kHighBits) - 1)) << entry * kHighBits % 8;
    }
  }
  if constexpr (kFills) std::memcpy(place, run, kEntries * kBits / 2);
}

/// Always a whole stage.
template <Codes kCodes, class Byte>
[[gnu::flatten]] void move_indices(Lines<Byte> lines, FourStages& stages, int64_t /*blocks*/) {
  constexpr Codebook kBook = kind_of(kCodes).book;
  constexpr int kBlocks = kStageInputs / kBlockInputs;
  const auto block = [&](int64_t index) {
    return Lines<Byte>{lines.first + index * bits_in_block(kind_of(kCodes)) * lines.columns / 8, lines.column,
                       lines.columns};
  };
  if constexpr (kBook.has_signs) {
    with_words<kBlocks>(lines, stages, Stage::kSignsAt, [&](FourWords* signs) {
      _Pragma("GCC unroll 8") for (int i = 0; i < kBlocks; ++i) {
        if (Lines<Byte>::kAreFilled) signs[i] = reorder_signs(signs[i]);
        block(i).move(0, signs[i], 4);
        if (!Lines<Byte>::kAreFilled) signs[i] = reorder_signs(signs[i]);
      }
    });
  }
  _Pragma("GCC unroll 2") for (int64_t index = 0; index < kBlocks; ++index)
      move_block_of_indices<kCodes>(block(index).after(kBook.has_signs ? 4 : 0), stages, index);
}

template <class Byte>
using MoveCodes = void (*)(Lines<Byte> lines, FourStages& stages, int64_t blocks);

template <Codes kCodes, bool kIsSplit, class Byte>
constexpr MoveCodes<Byte> code_mover() {
  constexpr CodeKind kKind = kind_of(kCodes);
  if constexpr (kKind.storage == CodeKind::Storage::kPlanes) return move_planes<kKind.bits, kIsSplit, Byte>;
  if constexpr (kKind.storage == CodeKind::Storage::kTrits) return move_trits<Byte>;
  if constexpr (kKind.storage == CodeKind::Storage::kCodebook) return move_indices<kCodes, Byte>;
}

/// By `Codes`. Planes are split for float products.
template <bool kIsSplit, class Byte>
inline constexpr std::array kCodeMovers = []<int... kKind>(std::integer_sequence<int, kKind...>) {
  return std::array{code_mover<static_cast<Codes>(kKind), kIsSplit, Byte>()...};
}
(std::make_integer_sequence<int, kKindsOfCodes>());

}  // namespace symfuse::detail
