// Integers of 4 or 8 bits in groups, as GPTQ, AWQ and compressed-tensors make them.

#include "base/errors.h"
#include "kernels/formats/readers.h"

namespace symfuse::detail {
namespace {

/// What turns signed codes, and their zero points, into unsigned ones.
int bias_of(DType codes) { return codes == DType::kInt8 ? 128 : 0; }

void check_integers(const std::string& name, DType type) {
  require(type == DType::kUInt8 || type == DType::kInt8 || type == DType::kInt32 || type == DType::kInt64,
          "{} is {}, expected uint8, int8, int32 or int64", name, name_of(type));
}

void check_zero_points(const Stack& stack) {
  const Weight& weight = stack.weight;
  const std::string name = stack.name_of_part("zero_points");
  const Dims shape = stack.shape_of_scales();
  stack.check_part("zero_points", weight.zero_points, shape);
  check_integers(name, weight.zero_points.dtype());
  const int least = -bias_of(weight.data.dtype());
  const int most = stack.format->bits == 4 ? 16 : least + 255;  // GPTQ's first version stores one less, in 4 bits.
  const Outputs read = stack.read();
  for (int64_t expert = 0; expert < stack.experts(); ++expert) {
    const Grid zeros = stack.grid(weight.zero_points, expert);
    for (int64_t i = 0, row = -1; i < read.count; ++i) {
      if (row == read[i] / weight.group_outputs) continue;
      row = read[i] / weight.group_outputs;
      for (int64_t column = 0; column < shape[1]; ++column) {
        const int64_t zero = zeros.integer(row, column);
        require(zero >= least && zero <= most, "{} holds {}, expected {} to {}", name, zero, least, most);
      }
    }
  }
}

/// Sorted by group, the inputs must fall into the same runs as without an index.
void check_group_index(const Stack& stack) {
  const Weight& weight = stack.weight;
  const std::string name = stack.name_of_part("group_index");
  const Range inputs{0, stack.expected.inputs};
  check_shape(name, weight.group_index, stack.stacked({inputs.count}));
  check_integers(name, weight.group_index.dtype());
  require(inputs.count <= INT32_MAX, "{} has {} inputs, and the limit is {}", name, inputs.count, INT32_MAX);
  const int64_t groups = ceil_div(inputs.count, weight.group_size);
  for (int64_t expert = 0; expert < stack.experts(); ++expert) {
    const Grid index = stack.grid(weight.group_index, expert);
    std::vector<int64_t> members(groups);
    for (int64_t input = 0; input < inputs.count; ++input) {
      const int64_t group = index.integer(input);
      require(group >= 0 && group < groups, "{} holds {}, expected 0 to {}", name, group, groups - 1);
      ++members[group];
    }
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t size = inputs.part(group * weight.group_size, weight.group_size).count;
      require(members[group] == size, "{} puts {} inputs in group {}, expected {}", name, members[group], group, size);
    }
  }
}

Layout check_integer_groups(Stack& stack) {
  const bool nibbles = stack.format->bits == 4;
  nibbles ? stack.check_codes(4, {DType::kUInt8, DType::kInt32})
          : stack.check_codes(8, {DType::kUInt8, DType::kInt32, DType::kInt8});
  const int group = stack.check_groups();
  const bool has_zero_points = is_given(stack.weight.zero_points);
  if (has_zero_points) check_zero_points(stack);
  if (is_given(stack.weight.group_index)) check_group_index(stack);
  return Coding{nibbles ? Codes::k4Bit : Codes::k8Bit, group, float_scales(stack),
                has_zero_points ? Factor::kZeroPoints : Factor::kNone};
}

}  // namespace

void read_integer_groups(const Matrix& matrix, int64_t output, Range inputs, Stage& stage) {
  read_codes_and_scales(matrix, output, inputs, stage);
  if (matrix.zero_points.data != nullptr) read_factors(matrix, matrix.zero_points, output, inputs, stage.offsets);
  const int bias = bias_of(matrix.data.type);
  for (std::uint8_t& code : stage.codes) code += bias;
  for (std::uint32_t& zero : stage.offsets.bits) zero = (zero + bias) & 255;
}

constinit const Format kInt4{{"int4"}, check_integer_groups, read_integer_groups, 4};
constinit const Format kInt8Groups{{"int8_groups"}, check_integer_groups, read_integer_groups, 8};

}  // namespace symfuse::detail
