// MXFP4 and NVFP4: e2m1 codes with a byte of scale, in GGUF's blocks or with the scales apart.

#include "kernels/formats/gguf_blocks.h"

namespace symfuse::detail {
namespace {

/// The scales come first, and each group's codes are two runs.
template <int kGroup>
void link_fp4(const Block& block) {
  const int groups = static_cast<int>(block.inputs.count) / kGroup;
  block.link_scales(8, groups, 0);
  block.link_runs(4, 0, groups, kGroup / 2);
}

template <int kGroup, Factor kInBlocks, Factor kApart>
Layout check_fp4(Stack& stack) {
  if (!is_given(stack.weight.scales)) return check_gguf<Coding{Codes::kE2m1, kGroup, kInBlocks}>(stack);
  stack.check_codes(4, {DType::kUInt8, DType::kInt8});
  return Coding{Codes::kE2m1, check_byte_scales(stack, kGroup), kApart};
}

template <int kInputs, int kGroup, Factor kInBlocks, Factor kApart = kInBlocks>
constexpr Format fp4(std::string_view name) {
  constexpr int kBytes = kInputs / 2 + kInputs / kGroup;
  return {.info = {name, kInputs, kBytes},
          .check = check_fp4<kGroup, kInBlocks, kApart>,
          .read = read_codes_and_scales,
          .bits = 4,
          .wiring = wire_blocks<link_fp4<kGroup>, kInputs, kBytes, kGroup>};
}

}  // namespace

constinit const Format kMxfp4 = fp4<32, 32, Factor::kE8m0>("mxfp4");
constinit const Format kNvfp4 = fp4<64, 16, Factor::kUe4m3, Factor::kE4m3>("nvfp4");

}  // namespace symfuse::detail
