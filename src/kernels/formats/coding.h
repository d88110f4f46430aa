#pragma once

// Nearly every quantized format is small codes, with a scale and perhaps an offset for each group of inputs. A format
// describes itself in these terms, and kernels are written for them. Kernels include this header, so it holds little
// but data.

#include <cstddef>
#include <cstdint>

namespace symfuse::detail {

/// Kernels take the inputs in blocks, and factors are stored for a stage of eight blocks.
inline constexpr int kBlockInputs = 32;
inline constexpr int kStageInputs = 256;
inline constexpr int kStageBlocks = kStageInputs / kBlockInputs;
inline constexpr int kSmallestGroup = 16;

enum class Codes : std::uint8_t {
  k2Bit,
  k3Bit,
  k4Bit,
  k5Bit,
  k6Bit,
  k8Bit,
  kE2m1,
  kIq4,
  kE4m3,
  kSigns,
  kLow2Bit,  ///< -1 to 2.
  kTrits,
  kIq1,
  kIq2Xxs,
  kIq2Xs,
  kIq2S,
  kIq3Xxs,
  kIq3S,
};

template <std::size_t kSize>
struct Book {
  /// Code i of an entry is in byte i % 4, and from i = 4 on in its high nibble.
  std::uint32_t entries[kSize];
};

/// The same in 16 bits, for looking entries up in registers. An entry's high half lies in the gaps of its low one.
template <std::size_t kSize>
struct ShortBook : Book<kSize> {
  alignas(64) std::uint16_t halves[kSize];
};

/// Runs of 4 or 8 codes that a format names by their index.
struct Codebook {
  const std::uint32_t* entries = nullptr;
  int inputs = 0;
  int index_bits = 0;
  bool has_signs = false;                 ///< Each input has a bit besides, which becomes the highest of its code.
  const std::uint16_t* halves = nullptr;  ///< If it has up to 512 entries.
};

extern const ShortBook<256> kIq2XxsBook, kIq3XxsBook;
extern const ShortBook<512> kIq2XsBook, kIq3SBook;
extern const Book<1024> kIq2SBook;
extern const Book<4096> kIq1Book;  ///< The highest bit of an index takes away the eighth, where the others add it.

/// Of the groups that a kind of codes comes in. Kernels are compiled only for those.
enum class GroupSizes { kBlocks, kHalfBlocks, kEither };

/// What one of `Codes` means, and how it is stored.
struct CodeKind {
  enum class Storage {
    kPlanes,
    kFloats,  ///< e4m3, whose values are no small integers. It has no middle, and meets only floats.
    kTrits,
    kCodebook,
  };

  /// A code's value is `unit` times its entry. A table of zeros stands for none.
  struct Table {
    std::int8_t entries[16];
    float unit = 1;
  };

  int bits;
  /// Without a table, a code's value is the code less this. With one, all entries are smaller in magnitude.
  int middle;
  GroupSizes groups;
  Table table{};
  Codebook book{};
  Storage storage = book.inputs > 0 ? Storage::kCodebook : Storage::kPlanes;
  bool has_table = table.entries[1] != 0;
};

inline constexpr CodeKind::Table kE2m1Values{{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 0.5F};
inline constexpr CodeKind::Table kIq4Values{{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
/// -1, 0 and 1, first with an eighth more and then with one less.
inline constexpr CodeKind::Table kIq1Values{{-7, 1, 9, 0, -9, -1, 7}, 0.125F};
inline constexpr CodeKind::Table kIq2Values{{8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43}, 0.125F};
inline constexpr CodeKind::Table kIq3XxsValues{{4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62},
                                               0.25F};
inline constexpr CodeKind::Table kIq3SValues{{1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};

/// By `Codes`.
inline constexpr CodeKind kCodeKinds[] = {
    {2, 2, GroupSizes::kHalfBlocks},
    {3, 4, GroupSizes::kHalfBlocks},
    {4, 8, GroupSizes::kEither},
    {5, 16, GroupSizes::kBlocks},
    {6, 32, GroupSizes::kHalfBlocks},
    {8, 128, GroupSizes::kEither},
    {4, 16, GroupSizes::kEither, kE2m1Values},
    {4, 128, GroupSizes::kBlocks, kIq4Values},
    {8, 0, GroupSizes::kEither, {}, {}, CodeKind::Storage::kFloats},
    {1, 2, GroupSizes::kBlocks, {{-1, 1}}},
    {2, 1, GroupSizes::kBlocks},
    {4, 1, GroupSizes::kBlocks, {}, {}, CodeKind::Storage::kTrits},
    {4, 16, GroupSizes::kEither, kIq1Values, {kIq1Book.entries, 8, 12}},
    {4, 64, GroupSizes::kBlocks, kIq2Values, {kIq2XxsBook.entries, 8, 8, true, kIq2XxsBook.halves}},
    {4, 64, GroupSizes::kHalfBlocks, kIq2Values, {kIq2XsBook.entries, 8, 9, true, kIq2XsBook.halves}},
    {4, 64, GroupSizes::kHalfBlocks, kIq2Values, {kIq2SBook.entries, 8, 10, true}},
    {4, 64, GroupSizes::kBlocks, kIq3XxsValues, {kIq3XxsBook.entries, 4, 8, true, kIq3XxsBook.halves}},
    {4, 16, GroupSizes::kBlocks, kIq3SValues, {kIq3SBook.entries, 4, 9, true, kIq3SBook.halves}},
};
inline constexpr int kKindsOfCodes = sizeof kCodeKinds / sizeof(CodeKind);

// The functions here have internal linkage, like all code that kernels include.

static constexpr const CodeKind& kind_of(Codes codes) { return kCodeKinds[static_cast<int>(codes)]; }

/// What a block of one output takes in memory.
static constexpr int bits_in_block(const CodeKind& kind) {
  if (kind.storage == CodeKind::Storage::kTrits) return 56;
  if (kind.storage != CodeKind::Storage::kCodebook) return kBlockInputs * kind.bits;
  return kBlockInputs / kind.book.inputs * kind.book.index_bits + (kind.book.has_signs ? kBlockInputs : 0);
}

/// How scales or offsets are stored. They keep the size that the checkpoint gave them, since memory bounds decoding.
enum class Factor : std::uint8_t {
  kNone,
  kFp32,
  kFp16,
  kBf16,
  kE8m0,
  kE4m3,
  kUe4m3,          ///< It ignores the sign, and 127 is zero.
  kScaledBytes,    ///< int8, times an fp16 that the stage shares.
  kScaledNibbles,  ///< 0 to 15, likewise.
  kOddNibbles,     ///< 0 to 15 for 1, 3, ... 31, likewise.
  kZeroPoints,     ///< For offsets: the code, in a byte, that stands for zero.
};
inline constexpr int kKindsOfFactors = 11;

/// Without the shared one.
static constexpr int bits_of(Factor type) {
  if (type == Factor::kNone) return 0;
  if (type == Factor::kFp32) return 32;
  if (type == Factor::kFp16 || type == Factor::kBf16) return 16;
  return type == Factor::kScaledNibbles || type == Factor::kOddNibbles ? 4 : 8;
}

static constexpr bool is_shared(Factor type) {
  return type == Factor::kScaledBytes || type == Factor::kScaledNibbles || type == Factor::kOddNibbles;
}

/// Without offsets, a weight is its code's value times its group's scale. With them it is code * scale + offset, where
/// the code counts from zero.
struct Coding {
  Codes codes;
  int group;  ///< The inputs that share their factors: a power of two from 16 to 256.
  Factor scales;
  Factor offsets = Factor::kNone;

  bool operator==(const Coding&) const = default;
};

/// One output's weights for one stage, in a form that all formats share.
struct Stage {
  struct Factors {
    std::uint32_t shared;
    std::uint32_t bits[kStageInputs / kSmallestGroup];
  };

  /// With a codebook, `codes` has the indices, in 16 bits each, and from here on the signs, from the lowest bit up.
  static constexpr int kSignsAt = kStageInputs / 2;

  std::uint8_t codes[kStageInputs];
  Factors scales;
  Factors offsets;
};

}  // namespace symfuse::detail
