// GGUF's types with blocks of 32: an fp16 scale, for some an fp16 offset, and the codes.

#include <algorithm>

#include "kernels/formats/gguf_blocks.h"

namespace symfuse::detail {
namespace {

template <int kBits, bool kHasOffset>
constexpr auto kSmallBlock = []<class Byte>(Byte* block, int index, Stage& stage) {
  link_half(stage.scales.bits[index], block);
  if (kHasOffset) link_half(stage.offsets.bits[index], block + 2);
  auto* const rest = block + (kHasOffset ? 4 : 2);
  std::uint8_t* const codes = stage.codes + int64_t{32} * index;
  if constexpr (kBits == 8) {
    const auto flip_signs = [=] {
      std::transform(codes, codes + 32, codes, [](std::uint8_t code) { return code ^ 128; });
    };
    if (!kIsRead<Byte>) flip_signs();
    link_bytes(codes, rest, 32);
    if (kIsRead<Byte>) flip_signs();
  } else {
    if (kBits == 5) link_in_order<1, 32>(codes, 4, rest);
    link_runs<4, 16, 32>(codes, 0, rest + (kBits == 5 ? 4 : 0));
  }
};

template <Codes kCodes, Factor kOffsets = Factor::kNone>
constexpr Format small_blocks(std::string_view name) {
  constexpr int kBits = kind_of(kCodes).bits;
  constexpr bool kHasOffset = kOffsets != Factor::kNone;
  return gguf_format<kSmallBlock<kBits, kHasOffset>, 32, 4 * kBits + (kHasOffset ? 4 : 2),
                     Coding{kCodes, 32, Factor::kFp16, kOffsets}>(name);
}

}  // namespace

constinit const Format kQ8_0 = small_blocks<Codes::k8Bit>("q8_0");
constinit const Format kQ4_0 = small_blocks<Codes::k4Bit>("q4_0");
constinit const Format kQ4_1 = small_blocks<Codes::k4Bit, Factor::kFp16>("q4_1");
constinit const Format kQ5_0 = small_blocks<Codes::k5Bit>("q5_0");
constinit const Format kQ5_1 = small_blocks<Codes::k5Bit, Factor::kFp16>("q5_1");
constinit const Format kIq4Nl = small_blocks<Codes::kIq4>("iq4_nl");

}  // namespace symfuse::detail
