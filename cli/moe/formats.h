#pragma once

#include "moe/inputs.h"

namespace symfuse::cli {

/// What the rows that enter a product are.
enum class Encoding { kFloats, kInt8Rows, kInt8Blocks };

Encoding encoding_of(const MoeFlags& flags);

/// Throws `UsageError` unless a row of `inputs`, which `flag` sets, is a whole number of the format's blocks.
void check_width(const std::string& format, std::string_view flag, int64_t inputs);

/// On average, and without scales that lie apart.
double bytes_per_weight(const std::string& format);

/// A stack [experts, outputs, inputs] in one of `weight_formats()`, whose values have about this deviation.
MoeInputs::Matrices random_in_format(const std::string& format, const Dims& shape, float deviation, Random random);

}  // namespace symfuse::cli
