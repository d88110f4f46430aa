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

/// A row of A. For coded weights, one of int8 is made of `Int8Block`s.
struct Row {
  const std::byte* data;
  DType type;
  float scale = 1;  ///< In `Encoding::kInt8Row`.
};

constexpr int64_t int8_block_bytes(int64_t values) {
  return ceil_div(values, kBlockInputs) * int64_t{sizeof(Int8Block)};
}

/// Quantizes rows beforehand, if they travel or meet several matrices. A row's single scale goes behind it.
class RowEncoder {
 public:
  RowEncoder(const KernelTable& table, Encoding encoding, DType floats, int64_t width)
      : table_(&table), encoding_(encoding), floats_(floats), width_(width) {}

  /// Whether `encode` has anything to do.
  bool changes_rows() const { return encoding_ != Encoding::kFloats; }
  DType type() const { return changes_rows() ? DType::kInt8 : floats_; }
  int64_t bytes() const { return encoding_ == Encoding::kInt8Row ? scale_offset() + 4 : bytes_before(width_); }

  /// Returns `row` itself, or `out`, which has room for `bytes`.
  const std::byte* encode(const std::byte* row, std::byte* out) const {
    if (!changes_rows()) return row;
    const FloatKernels& kernels = kernels_for(*table_, floats_);
    if (encoding_ == Encoding::kInt8Blocks) {
      kernels.quantize_blocks(out, row, width_);
    } else {
      const float scale = kernels.quantize(reinterpret_cast<std::int8_t*>(out), row, width_);
      std::memcpy(out + scale_offset(), &scale, sizeof scale);
    }
    return out;
  }

  /// The same, for a row that has to be in `out`.
  void encode_into(const std::byte* row, std::byte* out) const {
    if (encode(row, out) != out) std::memcpy(out, row, bytes());
  }

  float scale_of(const std::byte* encoded) const {
    float scale = 1;
    if (encoding_ == Encoding::kInt8Row) std::memcpy(&scale, encoded + scale_offset(), sizeof scale);
    return scale;
  }

  // Unless it has one scale, a row can be made in pieces. They begin at multiples of 32.

  Range bytes_of(Range columns) const { return {bytes_before(columns.first), bytes_before(columns.count)}; }

  void encode_piece(const float* values, Range columns, std::byte* row) const {
    std::byte* const out = row + bytes_before(columns.first);
    if (!changes_rows()) return kernels_for(*table_, floats_).narrow(out, values, columns.count);
    kernels_for(*table_, DType::kFloat32)
        .quantize_blocks(out, reinterpret_cast<const std::byte*>(values), columns.count);
  }

 private:
  int64_t scale_offset() const { return round_up(width_, 4); }
  int64_t bytes_before(int64_t column) const {
    return changes_rows() ? int8_block_bytes(column) : column * size_of(floats_);
  }

  const KernelTable* table_;
  Encoding encoding_;
  DType floats_;
  int64_t width_;
};

}  // namespace symfuse::detail
