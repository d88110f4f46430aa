// The formats that `quantize` makes from floats, as they are read.

#include "kernels/formats/quantizers.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/errors.h"
#include "base/float_bits.h"
#include "kernels/formats/readers.h"

namespace symfuse::detail {
namespace {

using Floats = std::array<float, kStageInputs>;

/// Padded with zeros.
Floats read_floats(const Matrix& matrix, int64_t output, Range inputs) {
  Floats values{};
  const Grid& data = matrix.data;
  const auto convert = [&]<class Bits>(Bits /*tag*/, auto to_float) {
    Bits bits[kStageInputs] = {};
    if (data.column_stride == sizeof(Bits)) {
      std::memcpy(bits, data.at(output, inputs.first), inputs.count * sizeof(Bits));
    } else {
      for (int64_t i = 0; i < inputs.count; ++i) std::memcpy(&bits[i], data.at(output, inputs.first + i), sizeof(Bits));
    }
    std::transform(bits, bits + kStageInputs, values.begin(), to_float);
  };
  if (data.type == DType::kFloat32) convert(float{}, [](float value) { return value; });
  if (data.type == DType::kFloat16)
    convert(std::uint16_t{}, [](std::uint32_t half) { return widen_fp16<float>(half); });
  if (data.type == DType::kBFloat16)
    convert(std::uint16_t{}, [](std::uint32_t half) { return bits_as<float>(half << 16); });
  return values;
}

/// Magnitudes order like their bits, with NaN on top.
float largest_of(std::span<const float> values) {
  std::int32_t largest = 0;
  for (const float value : values) largest = std::max(largest, bits_as<std::int32_t>(value) & 0x7fffffff);
  return bits_as<float>(largest);
}

/// What a block's values are multiplied by: 0 if they are too small, or not finite.
float inverse_of(float scale) { return std::isfinite(1 / scale) ? 1 / scale : 0; }

template <QuantizeBlock kQuantize>
void read_as_blocks(const Matrix& matrix, int64_t output, Range inputs, Stage& stage) {
  const Floats values = read_floats(matrix, output, inputs);
  for (int64_t first = 0; first < inputs.count; first += 32) {
    const Float16 scale = kQuantize(stage.codes + first, &values[first]);
    stage.scales.bits[first / 32] = scale.bits;
    if (std::isfinite(static_cast<float>(scale))) continue;
    const float largest = largest_of({&values[first], 32});
    require(!std::isfinite(largest), "a weight of magnitude {} is too large to quantize with an fp16 scale", largest);
  }
}

/// What takes the largest magnitude of an output to 127.
float int8_scale_of(const Matrix& matrix, int64_t output) {
  float largest = 0;
  for (int64_t first = 0; first < matrix.inputs; first += kStageInputs) {
    const Floats values = read_floats(matrix, output, Range{0, matrix.inputs}.part(first, kStageInputs));
    largest = largest_of(std::array{largest, largest_of(values)});
  }
  return largest / 127 == 0 ? 1 : largest / 127;
}

void read_as_int8(const Matrix& matrix, int64_t output, Range inputs, Stage& stage) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer, ties to even, in the low bits.
  const auto scale = bits_as<float>(stage.scales.bits[0]);
  std::ranges::transform(read_floats(matrix, output, inputs), stage.codes, [scale](float value) {
    const auto code =
        static_cast<int>(bits_as<std::uint32_t>(value / scale + kRounder) - bits_as<std::uint32_t>(kRounder));
    return static_cast<std::uint8_t>(std::clamp(code, -127, 127) + 128);
  });
}

/// Rounds to nearest even, and stops at the largest finite code.
std::uint8_t to_e4m3(float value) {
  const float magnitude = std::abs(value) < 448 ? std::abs(value) : 448;
  // The last place of 2^14 is 2^-9, the smallest subnormal, so the addition does the rounding.
  const std::uint32_t subnormal = bits_as<std::uint32_t>(magnitude + 0x1p14F) - bits_as<std::uint32_t>(0x1p14F);
  const std::uint32_t normal = (round_significand<4, std::uint32_t>(magnitude) >> 20) - (120U << 3);
  return (magnitude < 0x1p-6F ? subnormal : normal) | (bits_as<std::uint32_t>(value) >> 31 << 7);
}

constexpr int kFp8Group = 128;

void read_as_fp8(const Matrix& matrix, int64_t output, Range inputs, Stage& stage) {
  const Floats values = read_floats(matrix, output, inputs);
  for (int64_t first = 0; first < inputs.count; first += kFp8Group) {
    const float scale = largest_of({&values[first], kFp8Group}) / 448;
    stage.scales.bits[first / kFp8Group] = bits_as<std::uint32_t>(scale);
    if (scale == 0) continue;
    for (int64_t i = first; i < first + kFp8Group; ++i) stage.codes[i] = to_e4m3(values[i] / scale);
  }
}

template <Coding kCoding>
Layout check_for(Stack& stack) {
  check_floats(stack);
  return kCoding;
}

/// In the narrow arithmetic the packer does the quantizing, with the kernel that it has for activations.
Layout check_for_int8(Stack& stack) {
  check_floats(stack);
  return int8_layout(stack);
}

}  // namespace

Float16 quantize_q8_0(std::uint8_t* codes, const float* values) {
  const float scale = largest_of({values, 32}) / 127;
  const float inverse = inverse_of(scale);
  std::fill_n(codes, 32, 128);
  for (int i = 0; inverse != 0 && i < 32; ++i) {
    const float scaled = values[i] * inverse;
    codes[i] += static_cast<int>(scaled + std::copysign(0x1.fffffep-2F, scaled));  // Ties away from zero.
  }
  return Float16(scale);
}

/// The first value of the largest magnitude becomes -8, whatever its sign.
Float16 quantize_q4_0(std::uint8_t* codes, const float* values) {
  const std::span block(values, 32);
  const float largest = largest_of(block);
  const auto extreme = std::ranges::find_if(block, [&](float value) { return std::abs(value) == largest; });
  const float scale = (extreme != block.end() ? *extreme : largest) / -8;
  const float inverse = inverse_of(scale);
  std::fill_n(codes, 32, 8);
  for (int i = 0; inverse != 0 && i < 32; ++i) codes[i] = std::min(15, static_cast<int>(values[i] * inverse + 8.5F));
  return Float16(scale);
}

constinit const Format kToInt8{{"int8"}, check_for_int8, read_as_int8, 0, int8_scale_of};
constinit const Format kToQ8_0{
    {"q8_0"}, check_for<Coding{Codes::k8Bit, 32, Factor::kFp16}>, read_as_blocks<quantize_q8_0>};
constinit const Format kToQ4_0{
    {"q4_0"}, check_for<Coding{Codes::k4Bit, 32, Factor::kFp16}>, read_as_blocks<quantize_q4_0>};
constinit const Format kToFp8{{"fp8"}, check_for<Coding{Codes::kE4m3, kFp8Group, Factor::kFp32}>, read_as_fp8};

}  // namespace symfuse::detail
