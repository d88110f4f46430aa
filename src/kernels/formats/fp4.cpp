// MXFP4 and NVFP4: e2m1 codes with a byte of scale, in GGUF's blocks or with the scales apart.

#include "kernels/formats/gguf_blocks.h"

namespace symfuse::detail {
namespace {

constexpr auto kMxfp4Block = [](auto* block, int index, Stage& stage) {
  link<8>(stage.scales.bits[index], 0, block[0], 0);
  link_runs<4, 16, 32>(stage.codes + int64_t{32} * index, 0, block + 1);
};

/// GGUF's scales have no sign, and there 127 is zero.
constexpr auto kNvfp4Block = [](auto* block, int index, Stage& stage) {
  for (int group = 0; group < 4; ++group) {
    if (block[group] != 127) link<7>(stage.scales.bits[4 * index + group], 0, block[group], 0);
  }
  link_runs<4, 8, 64>(stage.codes + int64_t{64} * index, 0, block + 4);
};

template <int kGroup, Factor kScales>
Layout check_fp4(Stack& stack) {
  if (!is_given(stack.weight.scales)) return check_gguf<Coding{Codes::kE2m1, kGroup, kScales}>(stack);
  stack.check_codes(4, {DType::kUInt8, DType::kInt8});
  return Coding{Codes::kE2m1, check_byte_scales(stack, kGroup), kScales};
}

template <const auto& kLayout, int64_t kInputs, int64_t kBlockBytes, int kGroup, Factor kScales>
constexpr Format fp4(std::string_view name) {
  const auto read = [](const Matrix& matrix, int64_t output, Range inputs, Stage& stage) {
    if (matrix.scales.data == nullptr) return read_gguf<kLayout, kInputs, kBlockBytes>(matrix, output, inputs, stage);
    read_codes_and_scales(matrix, output, inputs, stage);
  };
  return {.info = {name, kInputs, kBlockBytes},
          .check = check_fp4<kGroup, kScales>,
          .read = read,
          .bits = 4,
          .write = write_gguf<kLayout, kInputs, kBlockBytes>};
}

}  // namespace

constinit const Format kMxfp4 = fp4<kMxfp4Block, 32, 17, 32, Factor::kE8m0>("mxfp4");
constinit const Format kNvfp4 = fp4<kNvfp4Block, 64, 36, 16, Factor::kE4m3>("nvfp4");

}  // namespace symfuse::detail
