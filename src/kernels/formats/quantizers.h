#pragma once

#include <cstdint>

#include "symfuse/dtype.h"

namespace symfuse::detail {

/// Rounds 32 values as GGUF's tools do, and returns their scale. A code has a byte, and the middle one stands for zero.
/// The scale is not finite if a value is not, or is too large.
using QuantizeBlock = Float16 (*)(std::uint8_t* codes, const float* values);

Float16 quantize_q8_0(std::uint8_t* codes, const float* values);
Float16 quantize_q4_0(std::uint8_t* codes, const float* values);

}  // namespace symfuse::detail
