// MXFP4 and NVFP4: e2m1 codes with a byte of scale, in GGUF's blocks or with the scales apart.

#include "kernels/formats/readers.h"

namespace symfuse::detail {
namespace {

void read_mxfp4_block(Bytes block, int index, Stage& stage) {
  stage.scales.bits[index] = block[0];
  unpack_halves<16>(stage.codes + int64_t{32} * index, block + 1);
}

/// GGUF's scales have no sign, and there 127 is zero.
void read_nvfp4_block(Bytes block, int index, Stage& stage) {
  for (int64_t group = 0; group < 4; ++group) {
    stage.scales.bits[int64_t{4} * index + group] = block[group] == 127 ? 0 : block[group] & 127;
    unpack_halves<8>(stage.codes + int64_t{64} * index + 16 * group, block + 4 + 8 * group);
  }
}

template <int kGroup, Factor kScales>
Layout check_fp4(Stack& stack) {
  if (!is_given(stack.weight.scales)) return check_gguf<Coding{Codes::kE2m1, kGroup, kScales}>(stack);
  stack.check_codes(4, {DType::kUInt8, DType::kInt8});
  return Coding{Codes::kE2m1, check_byte_scales(stack, kGroup), kScales};
}

template <void (*kReadBlock)(Bytes, int, Stage&)>
void read_fp4(const Matrix& matrix, int64_t output, Range inputs, Stage& stage) {
  if (matrix.scales.data == nullptr) return read_gguf<kReadBlock>(matrix, output, inputs, stage);
  read_codes_and_scales(matrix, output, inputs, stage);
}

}  // namespace

constinit const Format kMxfp4{{"mxfp4", 32, 17}, check_fp4<32, Factor::kE8m0>, read_fp4<read_mxfp4_block>, 4};
constinit const Format kNvfp4{{"nvfp4", 64, 36}, check_fp4<16, Factor::kE4m3>, read_fp4<read_nvfp4_block>, 4};

}  // namespace symfuse::detail
