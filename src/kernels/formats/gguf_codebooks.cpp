// GGUF's types with codebooks. A block of 256 is a stage. Each of its groups has an odd scale under the block's fp16.

#include "kernels/formats/gguf_blocks.h"

namespace symfuse::detail {
namespace {

using stage_bits::index;
using stage_bits::sign;

void link_low_bytes(const Block& block, Range entries, int byte) {
  for (int i = 0; i < entries.count; ++i) block.link(index(static_cast<int>(entries.first) + i), byte + i, 0, 8);
}

/// Some types store seven signs of each eight, since an even number are negative.
void link_seven_signs(const Block& block, int first_input, int byte, int shift) {
  block.link(sign(first_input), byte, shift, 7);
  for (int i = 0; i < 7; ++i) block.link(sign(first_input + 7), byte, shift + i, 1);
}

/// The word in which the XXS types have the signs and the scale of a group.
void link_signs_and_scale(const Block& block, int group, int byte) {
  for (int i = 0; i < 4; ++i) link_seven_signs(block, 32 * group + 8 * i, byte, 7 * i);
  block.link(block.scale(group), byte, 28, 4);
}

/// A group has 16 bits: three more of each index, the scale, and the bit that all four indices end with.
void link_iq1_s(const Block& block) {
  block.link_half(kScales.shared, 0);
  link_low_bytes(block, {0, 32}, 2);
  for (int group = 0; group < 8; ++group) {
    const int byte = 34 + 2 * group;
    for (int i = 0; i < 4; ++i) {
      block.link(index(4 * group + i) + 8, byte, 3 * i, 3);
      block.link(index(4 * group + i) + 11, byte, 15, 1);
    }
    block.link(block.scale(group), byte, 12, 3);
  }
}

/// It ends with four times 16 bits, each with four scales and a nibble of the fp16.
void link_iq1_m(const Block& block) {
  link_low_bytes(block, {0, 32}, 0);
  for (int entry = 0; entry < 32; ++entry) block.link(index(entry) + 8, 32, 4 * entry, 4);
  for (int group = 0; group < 16; ++group) block.link(block.scale(group), 48 + group / 4 * 2, group % 4 * 3, 3);
  for (int i = 0; i < 4; ++i) block.link(kScales.shared + 4 * i, 48 + 2 * i, 12, 4);
}

void link_iq2_xxs(const Block& block) {
  block.link_half(kScales.shared, 0);
  for (int group = 0; group < 8; ++group) {
    link_low_bytes(block, {int64_t{4} * group, 4}, 2 + 8 * group);
    link_signs_and_scale(block, group, 6 + 8 * group);
  }
}

void link_iq2_xs(const Block& block) {
  block.link_half(kScales.shared, 0);
  for (int entry = 0; entry < 32; ++entry) {
    block.link(index(entry), 2 + 2 * entry, 0, 9);
    link_seven_signs(block, 8 * entry, 2 + 2 * entry, 9);
  }
  block.link_scales(4, 16, 66);
}

/// IQ2_S and IQ3_S.
template <int kEntries, int kGroups, int kSignsAt>
void link_with_all_signs(const Block& block) {
  constexpr int kHighBits = 64 / kEntries;
  block.link_half(kScales.shared, 0);
  link_low_bytes(block, {0, kEntries}, 2);
  for (int entry = 0; entry < kEntries; ++entry) block.link(index(entry) + 8, 66, entry * kHighBits, kHighBits);
  block.link(sign(0), kSignsAt, 0, kStageInputs);
  block.link_scales(4, kGroups, 42 + kEntries);
}

void link_iq3_xxs(const Block& block) {
  block.link_half(kScales.shared, 0);
  link_low_bytes(block, {0, 64}, 2);
  for (int group = 0; group < 8; ++group) link_signs_and_scale(block, group, 66 + 4 * group);
}

template <LinkBlock kLink, int kBlockBytes, Codes kCodes, int kGroup>
constexpr Format with_codebook(std::string_view name) {
  return gguf_format<kLink, kStageInputs, kBlockBytes, Coding{kCodes, kGroup, Factor::kOddNibbles}>(name);
}

}  // namespace

constinit const Format kIq1S = with_codebook<link_iq1_s, 50, Codes::kIq1, 32>("iq1_s");
constinit const Format kIq1M = with_codebook<link_iq1_m, 56, Codes::kIq1, 16>("iq1_m");
constinit const Format kIq2Xxs = with_codebook<link_iq2_xxs, 66, Codes::kIq2Xxs, 32>("iq2_xxs");
constinit const Format kIq2Xs = with_codebook<link_iq2_xs, 74, Codes::kIq2Xs, 16>("iq2_xs");
constinit const Format kIq2S = with_codebook<link_with_all_signs<32, 16, 34>, 82, Codes::kIq2S, 16>("iq2_s");
constinit const Format kIq3Xxs = with_codebook<link_iq3_xxs, 98, Codes::kIq3Xxs, 32>("iq3_xxs");
constinit const Format kIq3S = with_codebook<link_with_all_signs<64, 8, 74>, 110, Codes::kIq3S, 32>("iq3_s");

}  // namespace symfuse::detail
