#pragma once

#include <cstring>

#include "base/arithmetic.h"
#include "kernels/cpu/isa.h"

namespace symfuse::detail {

/// What a product makes of the activations, as it packs them.
enum class Encoding {
  kFloats,
  kInt8Blocks,  ///< A scale for each 32 values.
  kInt8Row,     ///< One scale.
};

/// For rows that travel, or meet several matrices: quantizes them beforehand if they have one scale, which goes behind
/// them, and leaves any others as they are.
class RowEncoder {
 public:
  RowEncoder(const KernelTable& table, Encoding encoding, DType floats, int64_t width)
      : quantize_(encoding == Encoding::kInt8Row ? kernels_for(table, floats).quantize : nullptr),
        floats_(floats),
        width_(width) {}

  /// Whether `encode` has anything to do.
  bool changes_rows() const { return quantize_ != nullptr; }
  DType type() const { return changes_rows() ? DType::kInt8 : floats_; }
  int64_t bytes() const { return changes_rows() ? scale_offset() + 4 : width_ * size_of(floats_); }

  /// Returns `row` itself, or `out`, which has room for `bytes`.
  const std::byte* encode(const std::byte* row, std::byte* out) const {
    if (!changes_rows()) return row;
    const float scale = quantize_(reinterpret_cast<std::int8_t*>(out), row, width_);
    std::memcpy(out + scale_offset(), &scale, sizeof scale);
    return out;
  }

  float scale_of(const std::byte* encoded) const {
    float scale = 1;
    if (changes_rows()) std::memcpy(&scale, encoded + scale_offset(), sizeof scale);
    return scale;
  }

 private:
  int64_t scale_offset() const { return round_up(width_, 4); }

  decltype(FloatKernels::quantize) quantize_;
  DType floats_;
  int64_t width_;
};

}  // namespace symfuse::detail
