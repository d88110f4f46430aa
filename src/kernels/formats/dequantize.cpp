// A weight's values, one by one. This is the definition of what the kernels compute with.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/errors.h"
#include "base/float_bits.h"
#include "base/float_mode.h"
#include "base/overlap.h"
#include "kernels/formats/format.h"

namespace symfuse {
namespace detail {
namespace {

float from_e4m3(std::uint32_t bits) {
  const std::uint32_t magnitude = bits & 127;
  const float finite =
      magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F : bits_as<float>((magnitude + (120 << 3)) << 20);
  return magnitude == 127 ? NAN : (bits & 128) != 0 ? -finite : finite;
}

float value_of(Factor type, const Stage::Factors& factors, int64_t group) {
  const std::uint32_t bits = factors.bits[group];
  switch (type) {
    case Factor::kFp32:
      return bits_as<float>(bits);
    case Factor::kFp16:
      return widen_fp16<float>(bits & 0xffff);
    case Factor::kBf16:
      return bits_as<float>(bits << 16);
    case Factor::kE8m0:
      return bits == 255 ? NAN : std::ldexp(1.F, static_cast<int>(bits) - 127);
    case Factor::kE4m3:
      return from_e4m3(bits);
    case Factor::kUe4m3:
      return bits == 127 ? 0 : from_e4m3(bits & 127);
    case Factor::kScaledBytes:
    case Factor::kScaledNibbles:
      return widen_fp16<float>(factors.shared) * static_cast<float>(static_cast<std::int8_t>(bits));
    case Factor::kOddNibbles:
      return widen_fp16<float>(factors.shared) * static_cast<float>(2 * bits + 1);
    default:
      return static_cast<float>(bits);
  }
}

float value_of(const Coding& coding, std::uint8_t code, float scale, float offset) {
  const CodeKind& kind = kind_of(coding.codes);
  if (kind.storage == CodeKind::Storage::kFloats) return from_e4m3(code) * scale;
  if (kind.has_table) return static_cast<float>(kind.table.entries[code]) * kind.table.unit * scale;
  if (coding.offsets == Factor::kNone) return static_cast<float>(code - kind.middle) * scale;
  if (coding.offsets == Factor::kZeroPoints) return (static_cast<float>(code) - offset) * scale;
  return static_cast<float>(code) * scale + offset;
}

void look_up_codes(const Codebook& book, Stage& stage) {
  const Stage stored = stage;
  for (int input = 0; input < kStageInputs; ++input) {
    const int64_t entry = input / book.inputs;
    const int place = input % book.inputs;
    const int index = stored.codes[2 * entry] | stored.codes[2 * entry + 1] << 8;
    const int sign = stored.codes[Stage::kSignsAt + input / 8] >> input % 8 & 1;
    stage.codes[input] = (book.entries[index] >> (place % 4 * 8 + place / 4 * 4) & 15) | sign << 3;
  }
}

/// A matrix, to be read a stage at a time.
struct Source : Matrix {
  explicit Source(const Matrix& matrix) : Matrix(matrix), wiring(is_wired() ? format->wiring() : Wiring()) {}

  /// Into a blank stage.
  void read(int64_t output, Range part, Stage& stage) const {
    if (!is_wired()) return format->read(*this, output, part, stage);
    using Words = std::array<std::uint32_t, sizeof(Stage) / 4>;
    Words blocks{};
    Words words{};
    const Range bytes = format->bytes_of(part);
    std::memcpy(blocks.data(), data.at(output, bytes.first), bytes.count);
    wiring.apply(words, blocks);
    stage = std::bit_cast<Stage>(words);
  }

  Wiring wiring;
};

void dequantize_row(std::span<float> row, const Coding& coding, const Source& matrix, int64_t output) {
  const Stage blank = matrix.blank_stage(output);
  for (int64_t first = 0; first < matrix.inputs; first += kStageInputs) {
    const Range inputs = Range{0, matrix.inputs}.part(first, kStageInputs);
    Stage stage = blank;
    matrix.read(output, inputs, stage);
    if (const CodeKind& kind = kind_of(coding.codes); kind.storage == CodeKind::Storage::kCodebook)
      look_up_codes(kind.book, stage);
    for (int64_t group = 0; group * coding.group < inputs.count; ++group) {
      const float scale = value_of(coding.scales, stage.scales, group);
      const float offset = value_of(coding.offsets, stage.offsets, group);
      const Range members = inputs.part(group * coding.group, coding.group);
      for (int64_t i = members.first; i < members.end(); ++i)
        row[matrix.order.empty() ? i : matrix.order[i]] = value_of(coding, stage.codes[i - first], scale, offset);
    }
  }
}

/// Floats that the packer is yet to quantize stay as they are.
void dequantize_row(std::span<float> row, const Dense& /*dense*/, const Source& matrix, int64_t output) {
  const Grid& data = matrix.data;
  for (int64_t i = 0; i < matrix.inputs; ++i)
    row[i] = data.type == DType::kInt8 ? static_cast<float>(data.integer(output, i)) : data.real(output, i);
}

void dequantize_row(std::span<float> row, const Layout& layout, const Source& matrix, int64_t output) {
  std::visit([&](const auto& each) { dequantize_row(row, each, matrix, output); }, layout);
  if (matrix.output_scales.data == nullptr) return;
  const float scale = matrix.output_scales.real(output);
  for (float& value : row) value *= scale;
}

Stack check_alone(const Weight& weight, Quantization quantize) {
  Expected expected = expect_own_shape("weight", weight, weight.data.rank() > 2);
  expected.quantize = quantize;
  return {weight, expected};
}

}  // namespace

void check_finite(const Matrix& matrix, const Layout& layout, Outputs outputs) {
  const Source source(matrix);
  std::vector<float> row(matrix.inputs);
  for (int64_t i = 0; i < outputs.count; ++i) {
    dequantize_row(row, layout, source, outputs[i]);
    for (int64_t input = 0; input < matrix.inputs; ++input) {
      require(std::isfinite(row[input]), "{} is {} at [{}, {}]: weights and their scales must be finite", matrix.name,
              row[input], outputs[i], input);
    }
  }
}

}  // namespace detail

using namespace detail;

Dims shape_of(const Weight& weight) {
  const Expected expected = expect_own_shape("weight", weight, weight.data.rank() > 2);
  if (!expected.experts) return {expected.outputs, expected.inputs};
  return {*expected.experts, expected.outputs, expected.inputs};
}

void dequantize(const TensorView& out, const Weight& weight, Quantization quantize) {
  const StandardFloatMode mode;
  const Stack stack = check_alone(weight, quantize);
  const auto inputs = static_cast<std::size_t>(stack.expected.inputs);
  check_shape("out", out, shape_of(weight));
  check_dtype("out", out, DType::kFloat32);
  check_device("out", out, {});
  for_each_view(weight, [&](std::string_view part, const ConstTensorView& view) {
    check_apart({{"out", out}}, {{stack.name_of_part(part), view}});
  });
  const int last = out.rank() - 1;
  if (inputs == 0) return;
  require(out.stride(last) == 1 || inputs == 1, "out has a stride of {} along its rows, which must be contiguous",
          out.stride(last));
  for (int64_t expert = 0; expert < stack.experts(); ++expert) {
    const Source matrix(stack.matrix(expert));
    for (int64_t output = 0; output < stack.expected.outputs; ++output) {
      const std::span row(static_cast<float*>(out.data()) + expert * out.stride(0) + output * out.stride(last - 1),
                          inputs);
      dequantize_row(row, stack.kind.layout, matrix, output);
    }
  }
}

}  // namespace symfuse
