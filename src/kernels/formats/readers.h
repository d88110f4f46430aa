#pragma once

// What the formats' files share, and the formats that they define.

#include <cstring>

#include "kernels/formats/format.h"

namespace symfuse::detail {

extern const Format kPlainFloats, kPlainInt8, kF32, kF16, kBf16;
extern const Format kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kIq4Nl;
extern const Format kQ2K, kQ3K, kQ4K, kQ5K, kQ6K, kIq4Xs;
extern const Format kIq1S, kIq1M, kIq2Xxs, kIq2Xs, kIq2S, kIq3Xxs, kIq3S;
extern const Format kQ1_0, kQ2_0, kTq1_0, kTq2_0;
extern const Format kInt4, kInt8Groups;
extern const Format kFp8, kMxfp8, kF8E4m3;
extern const Format kMxfp4, kNvfp4;
extern const Format kToInt8, kToQ8_0, kToQ4_0, kToFp8;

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
