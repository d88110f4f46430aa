// e4m3 codes, with scales by block, channel or tensor, with MXFP8's, or with none.

#include <bit>

#include "kernels/formats/gguf_blocks.h"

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

/// GGUF's have no scale.
Wiring wire_bare_codes() {
  Wiring wiring;
  wiring.link(stage_bits::code(0), 0, 8 * kStageInputs);
  wiring.flip(kScales[0], std::bit_cast<std::uint32_t>(1.F));
  return wiring;
}

}  // namespace

constinit const Format kF8E4m3{.info = {"f8_e4m3", 1, 1},
                               .check = check_gguf<Coding{Codes::kE4m3, kStageInputs, Factor::kFp32}>,
                               .wiring = wire_bare_codes};
constinit const Format kFp8{{"fp8"}, check_fp8, read_codes_and_scales, 8};
constinit const Format kMxfp8{{"mxfp8"}, check_mxfp8, read_codes_and_scales, 8};

}  // namespace symfuse::detail
