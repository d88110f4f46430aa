#pragma once

// What the formats' files share, and the formats that they define.

#include <cstring>

#include "kernels/formats/format.h"

namespace symfuse::detail {

extern const Format kPlainFloats, kPlainInt8, kF32, kF16, kBf16;
extern const Format kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kIq4Nl;
extern const Format kQ2K, kQ3K, kQ4K, kQ5K, kQ6K, kIq4Xs;
extern const Format kInt4, kInt8Groups;
extern const Format kFp8, kMxfp8;
extern const Format kMxfp4, kNvfp4;
extern const Format kToInt8, kToQ8_0, kToQ4_0, kToFp8;

using Bytes = const std::uint8_t* __restrict;

inline std::uint16_t load_half(Bytes from) { return static_cast<std::uint16_t>(from[0] | from[1] << 8); }

/// Byte i holds code i in its low nibble, and code `kBytes` + i in its high one.
template <int kBytes>
void unpack_halves(std::uint8_t* __restrict codes, Bytes bytes) {
  for (int i = 0; i < kBytes; ++i) {
    codes[i] = bytes[i] & 15;
    codes[kBytes + i] = bytes[i] >> 4;
  }
}

/// `Format::check` for a GGUF type.
template <Coding kCoding>
Layout check_gguf(Stack& stack) {
  stack.refuse_all_but({});
  stack.check_blocks();
  return kCoding;
}

/// `Format::read` for a GGUF type, from a function that reads the block with this index in its stage.
template <void (*kReadBlock)(Bytes block, int index, Stage& stage)>
void read_gguf(const Matrix& matrix, int64_t output, Range inputs, Stage& stage) {
  const FormatInfo& info = matrix.format->info;
  const auto* block = reinterpret_cast<const std::uint8_t*>(
      matrix.data.at(output, inputs.first / info.block_inputs * info.block_bytes));
  for (int index = 0; index * info.block_inputs < inputs.count; ++index, block += info.block_bytes)
    kReadBlock(block, index, stage);
}

/// Checks that `data` is floats, and comes alone.
void check_floats(const Stack& stack);
/// The end of a check whose result is int8 with a scale for each output.
Layout int8_layout(Stack& stack);

// For formats whose scales lie apart from their codes.

/// `Format::read` for codes of the format's `bits`, which are packed along the inputs, lowest bits first.
void read_codes_and_scales(const Matrix& matrix, int64_t output, Range inputs, Stage& stage);
/// The same for integers, with their zero points if they have any.
void read_integer_groups(const Matrix& matrix, int64_t output, Range inputs, Stage& stage);
/// Reads the element of `factors`, which is shaped like the scales, for each `Coding::group` of `inputs`.
void read_factors(const Matrix& matrix, const Grid& factors, int64_t output, Range inputs, Stage::Factors& out);
/// The `Coding::group` for groups of this size.
int stored_group(int64_t group_size, int64_t inputs);
/// How float scales of `stack` are stored. It throws for other types.
Factor float_scales(const Stack& stack);
/// Checks a format that has a byte of scale for each output and `group` inputs. Returns its `Coding::group`.
int check_byte_scales(Stack& stack, int group);

}  // namespace symfuse::detail
