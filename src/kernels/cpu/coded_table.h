#pragma once

// The kernels for weights in a `Coding`. Like kernel_table.h, this holds only plain data.
//
// A panel is a run of stages, and a stage is [scales] [offsets] [up to 8 blocks of codes]. All are made of *lines*, in
// which each column of the panel has 32 bits:
//
// - A *step* is four inputs, whose codes a kernel wants in the four bytes of a lane. A block of n-bit codes has n
//   lines: a plane of 8 bits, or planes of 4, 2 and 1 bits that hold the codes from their low bits up. In a plane of p
//   bits, step s lies in line s * p / 8, at bit s * p % 8 of each byte.
// - For float products, each 16 bytes of codes hold first the low halves of four lanes, and then the high ones.
//   Widening bytes to 16 bits then puts two inputs of each column back into its lane.
// - With a codebook, a block begins with a line of signs, if there are any. The sign of step s is at bit
//   s % 2 * 4 + s / 2 of its byte. The indices follow without gaps, from the lowest bits up, in the order
//   [column / 4][entry][column % 4].
// - Trits have a line whose bytes are fractions, with the codes of the first five steps as their digits in base 3. Each
//   of the other steps follows as [column], in a byte of four times 2 bits.
// - Kernels *translate* those two into a plane of 4 bits, a line at a time.
// - Codes that are floats have their nibbles swapped. In the place of offsets they have a line that begins with their
//   `FloatMarks`.
// - Factors of a byte or a nibble fill a lane in the order of their groups, behind the shared fp16 if there is one.
//   Wider ones lie as [group][column].

#include <cstddef>
#include <cstdint>

#include "kernels/formats/coding.h"
#include "kernels/formats/move.h"

namespace symfuse::detail {

using std::int64_t;

inline constexpr int kBlockSteps = kBlockInputs / 4;

/// A bit for each block of a stage.
struct FloatMarks {
  /// It has a zero or a subnormal. In real weights that is one block in twenty, and the others decode faster.
  std::uint8_t tiny;
  std::uint8_t nan;  ///< Kernels do not look for those, so packing refuses them.
};

/// Decoded factors lie as [panel][block, or half of one][column]. This is how many a column of a panel has room for.
inline constexpr int kStageFactors = kStageInputs / kSmallestGroup;

/// One call of a kernel: sums += a * b over some blocks, for a few rows and one or more panels. Strides are in bytes.
struct CodedArgs {
  const std::byte* a;  ///< [block][row], as `PackBlocks` leaves them.
  const std::byte* b;
  int64_t panel_stride;
  int64_t blocks;
  bool halves;  ///< Each half of a block has factors of its own.
  const float* scales;
  const float* offsets;  ///< Or null.
  std::byte* sums;
  int64_t sums_stride;
  /// In each block it prefetches, and then moves on by `prefetch_step`: a tile takes `prefetch_lines` cache lines, and
  /// a direct kernel a block's worth for each panel.
  std::uintptr_t prefetch;
  int64_t prefetch_step;
  int64_t prefetch_lines;
};

struct CodedTile {
  void (*run)(const CodedArgs&);
  int panels;
};

/// 32 values of a row of A in `Encoding::kInt8Blocks`. It is the same for all kinds of codes and instruction sets.
struct Int8Block {
  /// Of the first two values of each step, and of the last two.
  struct Sums {
    std::int16_t front;
    std::int16_t back;
  };

  std::int8_t values[kBlockInputs];
  float scale;
  Sums halves[2];
};

/// Lays out up to a stage of whole blocks of a row of A, `stride` bytes apart. They are floats, or `Int8Block`s.
using PackBlocks = void (*)(std::byte* packed, int64_t stride, const std::byte* row, int64_t blocks, bool halves);

/// For one kind of codes and one encoding of A. The two ways give the same bits.
struct CodedKernel {
  static constexpr int kMaxRows = 6;

  PackBlocks pack;
  int packed_bytes;  ///< Of one block of one row.

  /// A few rows are bound by memory, and decode in registers.
  int direct_rows;
  CodedTile direct[kMaxRows];            ///< By rows - 1.
  CodedTile direct_if_normal[kMaxRows];  ///< For blocks of floats that have no tiny one.

  /// More rows share the decoding: `expand` puts some blocks of a panel into the cache, for the tiles to read.
  void (*expand)(std::byte* expanded, const std::byte* codes, int64_t blocks);
  int expanded_bytes;  ///< Of one block.
  int rows;            ///< Of the largest tile.
  CodedTile tile[kMaxRows];
};

struct CodedKernels {
  CodedKernel by_codes[kKindsOfCodes];  ///< Without `pack` where the encoding does not suit the codes.
};

/// One stage's factors for one panel, on their way to floats.
struct FactorArgs {
  const std::byte* stored;
  int groups;
  int copies;  ///< Of each: the blocks in a group.
  /// For offsets. Kernels count codes from their middle, so the offset that they get is larger by middle * scale.
  float middle;
  const float* scales;
};

using DecodeFactors = void (*)(float* out, const FactorArgs& args);

/// By `Factor`.
struct FactorKernels {
  DecodeFactors scales[kKindsOfFactors];
  DecodeFactors offsets[kKindsOfFactors];
};

/// Up to 32 bits of every column of a stage, as they lie in a panel.
struct Piece {
  enum class Kind : std::uint8_t {
    kLine,
    kSplitLine,  ///< In the order for float products.
    kHalves,
    kBytes,
    kIndices,  ///< Two of a codebook, which the word has in its halves.
  };

  Kind kind;
  int offset;
  int index_bits = 0;
  int stride = 0;  ///< Of the indices, from four columns to the next.
};

/// Rows move 16 bytes at a time. The last such *quad* ends with the row, and so may overlap the one before.
inline constexpr int kQuadBytes = 16;
inline constexpr int kMostQuads = (sizeof(Stage) + kQuadBytes - 1) / kQuadBytes;

/// Between one stage of a panel and a row for each of its columns. The side that is read is never written.
struct StageArgs {
  std::byte* rows;
  int64_t row_stride;
  int row_bytes;
  std::byte* stage;
  const Piece* pieces;
  int piece_count;
  bool is_short;            ///< It has fewer than eight blocks.
  const WiredWord* wiring;  ///< Of each piece, from the words of the rows' quads, or the other way round.
  // Packing prefetches from the first of these on, and unpacking from the second, as many bytes as the rows have.
  std::uintptr_t later_rows;
  std::uintptr_t later_stage;
};

using MoveStage = void (*)(const StageArgs& args);

}  // namespace symfuse::detail
