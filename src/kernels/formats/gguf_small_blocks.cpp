// GGUF's types with blocks of 32: an fp16 scale, for some an fp16 offset, and the codes.

#include "kernels/formats/readers.h"

namespace symfuse::detail {
namespace {

template <Coding kCoding>
void read_small_block(Bytes block, int index, Stage& stage) {
  constexpr int kBits = kBitsOfCodes[static_cast<int>(kCoding.codes)];
  constexpr bool kHasOffset = kCoding.offsets != Factor::kNone;
  stage.scales.bits[index] = load_half(block);
  if (kHasOffset) stage.offsets.bits[index] = load_half(block + 2);
  const Bytes rest = block + (kHasOffset ? 4 : 2);
  std::uint8_t* const codes = stage.codes + int64_t{32} * index;
  if constexpr (kBits == 8) {
    for (int i = 0; i < 32; ++i) codes[i] = rest[i] ^ 128;
  } else if constexpr (kBits == 5) {
    unpack_halves<16>(codes, rest + 4);
    for (int i = 0; i < 32; ++i) codes[i] |= (rest[i / 8] >> i % 8 & 1) << 4;
  } else {
    unpack_halves<16>(codes, rest);
  }
}

template <Codes kCodes, Factor kOffsets = Factor::kNone>
constexpr Format small_blocks(std::string_view name, int64_t bytes) {
  constexpr Coding kCoding{kCodes, 32, Factor::kFp16, kOffsets};
  return {{name, 32, bytes}, check_gguf<kCoding>, read_gguf<read_small_block<kCoding>>};
}

}  // namespace

constinit const Format kQ8_0 = small_blocks<Codes::k8Bit>("q8_0", 34);
constinit const Format kQ4_0 = small_blocks<Codes::k4Bit>("q4_0", 18);
constinit const Format kQ4_1 = small_blocks<Codes::k4Bit, Factor::kFp16>("q4_1", 20);
constinit const Format kQ5_0 = small_blocks<Codes::k5Bit>("q5_0", 22);
constinit const Format kQ5_1 = small_blocks<Codes::k5Bit, Factor::kFp16>("q5_1", 24);
constinit const Format kIq4Nl = small_blocks<Codes::kIq4>("iq4_nl", 18);

}  // namespace symfuse::detail
