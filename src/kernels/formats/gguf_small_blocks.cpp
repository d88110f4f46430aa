// GGUF's types with blocks of 32: an fp16 scale, for some an fp16 offset, and the codes.

#include "kernels/formats/gguf_blocks.h"

namespace symfuse::detail {
namespace {

template <int kBits, bool kHasOffset>
void link_small_block(const Block& block) {
  constexpr int kRest = kHasOffset ? 4 : 2;
  block.link_half(block.scale(0), 0);
  if (kHasOffset) block.link_half(block.offset(0), 2);
  if (kBits == 8) {
    block.link_in_order(8, 0, kRest);
    for (int i = 0; i < 32; ++i) block.wiring.flip(block.code(i) + 7);  // Its codes are signed.
    return;
  }
  if (kBits == 5) block.link_in_order(1, 4, kRest);
  block.link_runs(4, 0, kRest + (kBits == 5 ? 4 : 0), 16);
}

template <Codes kCodes, Factor kOffsetType = Factor::kNone>
constexpr Format small_blocks(std::string_view name) {
  constexpr int kBits = kind_of(kCodes).bits;
  constexpr bool kHasOffset = kOffsetType != Factor::kNone;
  return gguf_format<link_small_block<kBits, kHasOffset>, 32, 4 * kBits + (kHasOffset ? 4 : 2),
                     Coding{kCodes, 32, Factor::kFp16, kOffsetType}>(name);
}

}  // namespace

constinit const Format kQ8_0 = small_blocks<Codes::k8Bit>("q8_0");
constinit const Format kQ4_0 = small_blocks<Codes::k4Bit>("q4_0");
constinit const Format kQ4_1 = small_blocks<Codes::k4Bit, Factor::kFp16>("q4_1");
constinit const Format kQ5_0 = small_blocks<Codes::k5Bit>("q5_0");
constinit const Format kQ5_1 = small_blocks<Codes::k5Bit, Factor::kFp16>("q5_1");
constinit const Format kIq4Nl = small_blocks<Codes::kIq4>("iq4_nl");

}  // namespace symfuse::detail
