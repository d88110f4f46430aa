#pragma once

// What the tests of topk and route share.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include <symfuse/symfuse.h>

#include "support/properties.h"

namespace symfuse::test::selection {

inline const std::vector<DType> kFloatTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

/// A matrix of any type that owns exactly the memory that its strides span, so that AddressSanitizer sees a step
/// beyond it. The gaps hold NaN, which would win every row if it were read.
class Matrix {
 public:
  Matrix(DType type, int64_t rows, int64_t cols) : Matrix(type, rows, cols, cols, 1) {}
  Matrix(DType type, int64_t rows, int64_t cols, int64_t row_stride, int64_t col_stride)
      : element_bytes_(size_of(type)) {
    const int64_t down = (rows - 1) * row_stride;
    const int64_t across = (cols - 1) * col_stride;
    const bool empty = rows == 0 || cols == 0;
    const int64_t first = empty ? 0 : -std::min<int64_t>(down, 0) - std::min<int64_t>(across, 0);
    bytes_.assign(empty ? 0 : (std::abs(down) + std::abs(across) + 1) * element_bytes_, 0xff);
    view_ = {bytes_.data() + first * element_bytes_, type, {rows, cols}, {row_stride, col_stride}};
  }
  Matrix(Matrix&&) = default;

  const TensorView& view() const { return view_; }
  ConstTensorView first_row() const { return {view_.data(), view_.dtype(), {view_.size(1)}, {view_.stride(1)}}; }
  /// The gaps too.
  bool same_bytes(const Matrix& other) const { return bytes_ == other.bytes_; }

  std::uint64_t bits(int64_t row, int64_t col) const {
    std::uint64_t bits = 0;
    std::memcpy(&bits, at(row, col), element_bytes_);
    return bits;
  }
  void set_bits(int64_t row, int64_t col, std::uint64_t bits) { std::memcpy(at(row, col), &bits, element_bytes_); }

  float value(int64_t row, int64_t col) const {
    if (view_.dtype() == DType::kFloat16) return static_cast<float>(*static_cast<Float16*>(at(row, col)));
    if (view_.dtype() == DType::kBFloat16) return static_cast<float>(*static_cast<BFloat16*>(at(row, col)));
    return *static_cast<float*>(at(row, col));
  }
  void set_value(int64_t row, int64_t col, float value) {
    if (view_.dtype() == DType::kFloat16) return set_bits(row, col, Float16(value).bits);
    if (view_.dtype() == DType::kBFloat16) return set_bits(row, col, BFloat16(value).bits);
    *static_cast<float*>(at(row, col)) = value;
  }

 private:
  void* at(int64_t row, int64_t col) const {
    return static_cast<std::byte*>(view_.data()) + (row * view_.stride(0) + col * view_.stride(1)) * element_bytes_;
  }

  int64_t element_bytes_;
  std::vector<unsigned char> bytes_;
  TensorView view_;
};

/// No team, and then one thread and three on each instruction set.
inline std::vector<std::optional<Team>> every_team() {
  std::vector<std::optional<Team>> teams = {std::nullopt};
  for (const std::string& isa : machine_info().isas) {
    for (const int threads : {1, 3})
      teams.emplace_back(init({.pes = 1, .threads = threads, .bind = false, .isa = isa}));
  }
  return teams;
}

inline std::string describe(const std::optional<Team>& team) {
  return team ? std::string(team->isa()) + " on " + std::to_string(team->threads()) + " threads" : "no team";
}

/// The message of the kInvalidArgument that `call` throws.
inline std::string refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::kInvalidArgument);
    return error.what();
  }
  return "accepted";
}

}  // namespace symfuse::test::selection
