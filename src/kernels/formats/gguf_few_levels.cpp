// GGUF's types whose weights take two to four levels, under one fp16 for each block.

#include "kernels/formats/gguf_blocks.h"
#include "kernels/formats/trits.h"

namespace symfuse::detail {
namespace {

template <int kBits, int kInputs>
constexpr auto kBlockInOrder = [](auto* block, int index, Stage& stage) {
  link_half(stage.scales.bits[index], block);
  link_in_order<kBits, kInputs>(stage.codes + int64_t{index} * kInputs, 0, block + 2);
};

constexpr auto kTq2Block = [](auto* block, int /*index*/, Stage& stage) {
  link_runs<2>(stage.codes, 0, block);
  link_half(stage.scales.bits[0], block + 64);
};

/// Each of `kRun` bytes has one trit of each of `kTrits` runs of codes.
template <int kRun, int kTrits, class Byte>
void link_fractions(std::uint8_t* __restrict codes, Byte* __restrict bytes) {
  for (int i = 0; i < kRun; ++i) {
    if constexpr (kIsRead<Byte>) {
      spread_trits<kTrits>(codes + i, kRun, bytes[i]);
    } else {
      bytes[i] = fraction_of<kTrits>(codes + i, kRun);
    }
  }
}

constexpr auto kTq1Block = [](auto* block, int /*index*/, Stage& stage) {
  link_fractions<32, 5>(stage.codes, block);
  link_fractions<16, 5>(stage.codes + 160, block + 32);
  link_fractions<4, 4>(stage.codes + 240, block + 48);
  link_half(stage.scales.bits[0], block + 52);
};

template <const auto& kLayout, int kInputs, int64_t kBlockBytes, Codes kCodes>
constexpr Format few_levels(std::string_view name) {
  return gguf_format<kLayout, kInputs, kBlockBytes, Coding{kCodes, kInputs, Factor::kFp16}>(name);
}

}  // namespace

constinit const Format kQ1_0 = few_levels<kBlockInOrder<1, 128>, 128, 18, Codes::kSigns>("q1_0");
constinit const Format kQ2_0 = few_levels<kBlockInOrder<2, 64>, 64, 18, Codes::kLow2Bit>("q2_0");
constinit const Format kTq1_0 = few_levels<kTq1Block, 256, 54, Codes::kTrits>("tq1_0");
constinit const Format kTq2_0 = few_levels<kTq2Block, 256, 66, Codes::kLow2Bit>("tq2_0");

}  // namespace symfuse::detail
