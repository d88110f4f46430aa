#include "kernels/formats/readers.h"

#include <numeric>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

void read_codes(const Matrix& matrix, int64_t output, Range inputs, Stage& stage) {
  const int per_byte = 8 / matrix.format->bits;
  const int64_t size = size_of(matrix.data.type);
  if (!matrix.order.empty()) {
    for (int64_t i = 0; i < inputs.count; ++i) {
      const int64_t input = matrix.order[inputs.first + i];
      const int64_t byte = per_byte == 2 ? input / 2 : input;
      const auto code = static_cast<std::uint8_t>(size == 4 ? matrix.data.at(output, byte / 4)[byte % 4]
                                                            : *matrix.data.at(output, byte));
      stage.codes[i] = per_byte == 2 ? code >> input % 2 * 4 & 15 : code;
    }
    return;
  }
  std::uint8_t bytes[kStageInputs] = {};
  const Range elements{inputs.first / per_byte / size, ceil_div(inputs.count, per_byte * size)};
  if (matrix.data.column_stride == size) {
    std::memcpy(bytes, matrix.data.at(output, elements.first), elements.count * size);
  } else {
    for (int64_t i = 0; i < elements.count; ++i) {
      const std::byte* const from = matrix.data.at(output, elements.first + i);
      size == 4 ? std::memcpy(bytes + 4 * i, from, 4) : std::memcpy(bytes + i, from, 1);
    }
  }
  if (per_byte == 1) return void(std::memcpy(stage.codes, bytes, inputs.count));
  for (int64_t i = 0; i < kStageInputs / 2; ++i) {
    stage.codes[2 * i] = bytes[i] & 15;
    stage.codes[2 * i + 1] = bytes[i] >> 4;
  }
}

}  // namespace

void read_codes_and_scales(const Matrix& matrix, int64_t output, Range inputs, Stage& stage) {
  read_codes(matrix, output, inputs, stage);
  read_factors(matrix, matrix.scales, output, inputs, stage.scales);
}

void read_factors(const Matrix& matrix, const Grid& factors, int64_t output, Range inputs, Stage::Factors& out) {
  const int64_t group = stored_group(matrix.group_size, matrix.inputs);
  const int64_t row = output / matrix.group_outputs;
  for (int64_t i = 0; i * group < inputs.count; ++i)
    out.bits[i] = factors.bits(row, (inputs.first + i * group) / matrix.group_size);
}

int stored_group(int64_t group_size, int64_t inputs) {
  return group_size >= inputs ? kStageInputs : static_cast<int>(std::gcd<int64_t>(group_size, kStageInputs));
}

Factor float_scales(const Stack& stack) {
  const DType type = stack.weight.scales.dtype();
  check_compute_float(stack.name_of_part("scales"), type);
  return type == DType::kFloat32 ? Factor::kFp32 : type == DType::kFloat16 ? Factor::kFp16 : Factor::kBf16;
}

int check_byte_scales(Stack& stack, int group) {
  Weight& weight = stack.weight;
  stack.refuse_all_but({"scales", "group_size"});
  require(weight.group_size == 0 || weight.group_size == group, "{} is {}, but {} has groups of {}",
          stack.name_of_part("group_size"), weight.group_size, weight.format, group);
  weight.group_size = group;
  weight.group_outputs = 1;
  stack.check_part("scales", weight.scales, {stack.expected.outputs, ceil_div(stack.expected.inputs, group)});
  check_dtype(stack.name_of_part("scales"), weight.scales, DType::kUInt8);
  return stored_group(group, stack.expected.inputs);
}

}  // namespace symfuse::detail
