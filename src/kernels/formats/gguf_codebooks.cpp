// GGUF's types with codebooks. A block of 256 is a stage. Each of its groups has an odd scale under the block's fp16.

#include "kernels/formats/gguf_blocks.h"

namespace symfuse::detail {
namespace {

constexpr int64_t kBlocksInStage = kStageInputs / kBlockInputs;

/// Some types store seven signs of each eight, since an even number are negative.
void add_eighth_signs(Stage& stage) {
  for (std::uint8_t& signs :
       std::span<std::uint8_t, kStageInputs / 8>(stage.codes + Stage::kSignsAt, kStageInputs / 8)) {
    std::uint8_t parity = signs ^ signs << 4;
    parity ^= parity << 2;
    signs |= (parity ^ parity << 1) & 128;
  }
}

/// The word in which the XXS types have the signs and the scale of 32 inputs.
void link_signs_and_scale(auto* bytes, int64_t block, Stage& stage) {
  std::uint32_t word = 0;
  std::uint8_t* const signs = stage.codes + Stage::kSignsAt + 4 * block;
  constexpr bool kReads = kIsRead<std::remove_pointer_t<decltype(bytes)>>;
  if constexpr (kReads) link_bytes(&word, bytes, sizeof word);
  std::conditional_t<kReads, const std::uint32_t, std::uint32_t>& stored = word;
  _Pragma("GCC unroll 4") for (int i = 0; i < 4; ++i) link<7>(signs[i], 0, stored, 7 * i);
  link<4>(stage.scales.bits[block], 0, stored, 28);
  if constexpr (!kReads) link_bytes(&word, bytes, sizeof word);
}

/// A word for 32 inputs has 3 high bits of each index, the scale, and the bit that all four indices end with.
constexpr auto kIq1SBlock = [](auto* __restrict data, int /*index*/, Stage& stage) {
  link_half(stage.scales.shared, data);
  link_bytes(stage.codes, data + 2, 32);
  for (int64_t block = 0; block < kBlocksInStage; ++block) {
    auto* const word = data + 34 + 2 * block;
    std::uint8_t* const high = stage.codes + Stage::kHighBitsAt + 2 * block;
    link<3>(high[0], 0, word[0], 0);
    link<3>(high[0], 4, word[0], 3);
    link<2>(high[1], 0, word[0], 6);
    link<1>(high[1], 2, word[1], 0);
    link<3>(high[1], 4, word[1], 1);
    link<3>(stage.scales.bits[block], 0, word[1], 4);
    _Pragma("GCC unroll 4") for (int i = 0; i < 4; ++i) link<1>(high[i / 2], i % 2 * 4 + 3, word[1], 7);
  }
};

/// Each of its last four words has four scales, and a nibble of the fp16.
constexpr auto kIq1MBlock = [](auto* __restrict data, int /*index*/, Stage& stage) {
  link_bytes(stage.codes, data, 32);
  link_bytes(stage.codes + Stage::kHighBitsAt, data + 32, 16);
  for (int64_t index = 0; index < 4; ++index) {
    auto* const word = data + 48 + 2 * index;
    std::uint32_t* const scales = stage.scales.bits + 4 * index;
    link<3>(scales[0], 0, word[0], 0);
    link<3>(scales[1], 0, word[0], 3);
    link<2>(scales[2], 0, word[0], 6);
    link<1>(scales[2], 2, word[1], 0);
    link<3>(scales[3], 0, word[1], 1);
    link<4>(stage.scales.shared, static_cast<int>(4 * index), word[1], 4);
  }
};

constexpr auto kIq2XxsBlock = []<class Byte>(Byte* __restrict data, int /*index*/, Stage& stage) {
  link_half(stage.scales.shared, data);
  for (int64_t block = 0; block < kBlocksInStage; ++block) {
    link_bytes(stage.codes + 4 * block, data + 2 + 8 * block, 4);
    link_signs_and_scale(data + 6 + 8 * block, block, stage);
  }
  if (kIsRead<Byte>) add_eighth_signs(stage);
};

constexpr auto kIq2XsBlock = []<class Byte>(Byte* __restrict data, int /*index*/, Stage& stage) {
  link_half(stage.scales.shared, data);
  _Pragma("GCC unroll 32") for (int i = 0; i < 32; ++i) {
    link<8>(stage.codes[i], 0, data[2 + 2 * i], 0);
    link<1>(stage.codes[Stage::kHighBitsAt + i / 8], i % 8, data[3 + 2 * i], 0);
    link<7>(stage.codes[Stage::kSignsAt + i], 0, data[3 + 2 * i], 1);
  }
  link_factors<4, 16>(stage.scales, data + 66);
  if (kIsRead<Byte>) add_eighth_signs(stage);
};

/// The S types have all that a stage has, as it has it.
template <int64_t kEntries, int kGroups>
constexpr auto kIqSBlock = [](auto* __restrict data, int /*index*/, Stage& stage) {
  link_half(stage.scales.shared, data);
  link_bytes(stage.codes, data + 2, kEntries);
  link_bytes(stage.codes + Stage::kHighBitsAt, data + 66, 8);
  link_bytes(stage.codes + Stage::kSignsAt, data + (kEntries == 32 ? 34 : 74), 32);
  link_factors<4, kGroups>(stage.scales, data + 42 + kEntries);
};

constexpr auto kIq3XxsBlock = []<class Byte>(Byte* __restrict data, int /*index*/, Stage& stage) {
  link_half(stage.scales.shared, data);
  link_bytes(stage.codes, data + 2, 64);
  for (int64_t block = 0; block < kBlocksInStage; ++block) link_signs_and_scale(data + 66 + 4 * block, block, stage);
  if (kIsRead<Byte>) add_eighth_signs(stage);
};

template <const auto& kLayout, int64_t kBlockBytes, Codes kCodes, int kGroup>
constexpr Format with_codebook(std::string_view name) {
  return gguf_format<kLayout, kStageInputs, kBlockBytes, Coding{kCodes, kGroup, Factor::kOddNibbles}>(name);
}

}  // namespace

constinit const Format kIq1S = with_codebook<kIq1SBlock, 50, Codes::kIq1, 32>("iq1_s");
constinit const Format kIq1M = with_codebook<kIq1MBlock, 56, Codes::kIq1, 16>("iq1_m");
constinit const Format kIq2Xxs = with_codebook<kIq2XxsBlock, 66, Codes::kIq2Xxs, 32>("iq2_xxs");
constinit const Format kIq2Xs = with_codebook<kIq2XsBlock, 74, Codes::kIq2Xs, 16>("iq2_xs");
constinit const Format kIq2S = with_codebook<kIqSBlock<32, 16>, 82, Codes::kIq2S, 16>("iq2_s");
constinit const Format kIq3Xxs = with_codebook<kIq3XxsBlock, 98, Codes::kIq3Xxs, 32>("iq3_xxs");
constinit const Format kIq3S = with_codebook<kIqSBlock<64, 8>, 110, Codes::kIq3S, 32>("iq3_s");

}  // namespace symfuse::detail
