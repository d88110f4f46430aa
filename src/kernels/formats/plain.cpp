// Floats, and int8 with a scale for each output.

#include "base/errors.h"
#include "kernels/formats/readers.h"

namespace symfuse::detail {
namespace {

Layout check_plain_floats(Stack& stack) {
  check_floats(stack);
  const DType type = stack.weight.data.dtype();
  const DType wanted = stack.expected.float_type.value_or(type);
  require(type == wanted, "{} is {}, expected the layer's {} or int8", stack.expected.name, name_of(type),
          name_of(wanted));
  stack.row_type = type;
  return Dense{type};
}

Layout check_int8(Stack& stack) {
  const Expected& expected = stack.expected;
  stack.refuse_all_but({"scales"});
  check_shape(expected.name, stack.weight.data, stack.stacked({expected.outputs, expected.inputs}));
  check_shape(stack.name_of_part("scales"), stack.weight.scales, stack.stacked({expected.outputs}));
  check_dtype(stack.name_of_part("scales"), stack.weight.scales, DType::kFloat32);
  if (expected.arithmetic == Arithmetic::kNarrow) {
    stack.weight.global_scale = stack.weight.scales;
  } else {
    stack.check_groups();
  }
  return int8_layout(stack);
}

/// GGUF's floats come as bytes, or in their own type.
template <DType kType>
Layout check_named_floats(Stack& stack) {
  ConstTensorView& data = stack.weight.data;
  if (data.dtype() == DType::kUInt8) {
    stack.check_blocks();
    const Dims shape = stack.stacked({stack.expected.outputs, stack.expected.inputs});
    Dims strides = data.strides();
    for (int axis = 0; axis < shape.rank() - 1; ++axis) {
      require(strides[axis] % size_of(kType) == 0, "{} has strides {}, expected whole elements of {}",
              stack.expected.name, to_string(data.strides()), name_of(kType));
      strides[axis] /= size_of(kType);
    }
    data = {data.data(), kType, shape, strides};
  }
  check_dtype(stack.expected.name, data, kType);
  if (stack.expected.quantize != Quantization::kNone) {
    stack.format = &quantizer(stack.expected.quantize);
    return stack.format->check(stack);
  }
  check_floats(stack);
  return Dense{kType};
}

}  // namespace

void check_floats(const Stack& stack) {
  const Expected& expected = stack.expected;
  const DType type = stack.weight.data.dtype();
  require(is_compute_float(type), "{} is {}, expected fp32, fp16, bf16 or int8, or a format", expected.name,
          name_of(type));
  check_shape(expected.name, stack.weight.data, stack.stacked({expected.outputs, expected.inputs}));
  require(!is_given(stack.weight.scales), "{} is {} and has scales, which only int8 weights take", expected.name,
          name_of(type));
  stack.refuse_all_but({});
}

Layout int8_layout(Stack& stack) {
  if (stack.expected.arithmetic != Arithmetic::kNarrow) return Coding{Codes::k8Bit, kStageInputs, Factor::kFp32};
  require(stack.expected.inputs <= kMaxInt8Depth, "{} has {} inputs, but int8 sums are exact only up to {}",
          stack.expected.name, stack.expected.inputs, kMaxInt8Depth);
  stack.kind.scaled = true;
  stack.row_type = DType::kInt8;
  return Dense{DType::kInt8};
}

constinit const Format kPlainFloats{{"floats"}, check_plain_floats};
constinit const Format kPlainInt8{{"int8"}, check_int8, read_integer_groups, 8};
constinit const Format kF32{{"f32", 1, 4}, check_named_floats<DType::kFloat32>};
constinit const Format kF16{{"f16", 1, 2}, check_named_floats<DType::kFloat16>};
constinit const Format kBf16{{"bf16", 1, 2}, check_named_floats<DType::kBFloat16>};

}  // namespace symfuse::detail
