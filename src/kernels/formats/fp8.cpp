// e4m3 codes, with scales by block, channel or tensor, or with MXFP8's.

#include <algorithm>

#include "kernels/formats/readers.h"

namespace symfuse::detail {
namespace {

Layout check_fp8(Stack& stack) {
  stack.refuse_all_but({"scales", "group_size", "group_outputs"});
  stack.check_codes(8, {DType::kUInt8});
  const int group = stack.check_groups();
  return Coding{Codes::kE4m3, group,
                stack.weight.scales.dtype() == DType::kUInt8 ? Factor::kE8m0 : float_scales(stack)};
}

Layout check_mxfp8(Stack& stack) {
  stack.check_codes(8, {DType::kUInt8});
  return Coding{Codes::kE4m3, check_byte_scales(stack, 32), Factor::kE8m0};
}

void read_fp8(const Matrix& matrix, int64_t output, Range inputs, Stage& stage) {
  read_codes(matrix, output, inputs, stage);
  read_factors(matrix, matrix.scales, output, inputs, stage.scales);

  // Kernels do not look for NaN among the codes, so its group's scale takes it over. All ones is NaN in every type.
  std::uint8_t largest = 0;
  for (const std::uint8_t code : stage.codes) largest = std::max<std::uint8_t>(largest, code & 127);
  if (largest < 127) return;
  for (int64_t i = 0; i < inputs.count; ++i) {
    if ((stage.codes[i] & 127) == 127) stage.scales.bits[i / stored_group(matrix.group_size, matrix.inputs)] = ~0U;
  }
}

}  // namespace

constinit const Format kFp8{{"fp8"}, check_fp8, read_fp8, 8};
constinit const Format kMxfp8{{"mxfp8"}, check_mxfp8, read_fp8, 8};

}  // namespace symfuse::detail
