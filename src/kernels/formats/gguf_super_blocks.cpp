// GGUF's types with blocks of 256. A block is a stage, and its groups have small scales under its fp16 one.

#include "kernels/formats/gguf_blocks.h"

namespace symfuse::detail {
namespace {

/// Two fp16. GGUF subtracts its minima, and offsets are added.
void link_shared_factors(const Block& block, int byte) {
  block.link_half(kScales.shared, byte);
  block.link_half(kOffsets.shared, byte + 2);
  block.wiring.flip(kOffsets.shared + 15);
}

/// The top two bits of a scale of six, which the block stores with 32 added. The highest is then the sign, flipped.
void link_top_of_scale(const Block& block, int group, int byte, int shift) {
  block.link(block.scale(group) + 4, byte, shift, 1);
  for (int bit = 5; bit < 8; ++bit) block.link(block.scale(group) + bit, byte, shift + 1, 1);
  block.wiring.flip(block.scale(group) + 5, 0b111);
}

void link_q2_k(const Block& block) {
  for (int group = 0; group < 16; ++group) {
    block.link(block.scale(group), group, 0, 4);
    block.link(block.offset(group), group, 4, 4);
  }
  block.link_runs(2, 0, 16);
  link_shared_factors(block, 80);
}

void link_q3_k(const Block& block) {
  block.link_runs(1, 2, 0);
  block.link_runs(2, 0, 32);
  for (int group = 0; group < 16; ++group) {
    block.link(block.scale(group), 96 + group % 8, group / 8 * 4, 4);
    link_top_of_scale(block, group, 104 + group % 4, group / 4 * 2);
  }
  block.link_half(kScales.shared, 108);
}

/// The 16 bytes that Q4_K and Q5_K begin with: two fp16, and eight scales and minima of 6 bits.
void link_scales_and_minima(const Block& block) {
  link_shared_factors(block, 0);
  const auto link_eight = [&](stage_bits::Factors factors, int byte, int shift) {
    for (int i = 0; i < 4; ++i) {
      block.link(factors[i], byte + i, 0, 6);
      block.link(factors[4 + i] + 4, byte + i, 6, 2);
      block.link(factors[4 + i], 12 + i, shift, 4);
    }
  };
  link_eight(kScales, 4, 0);
  link_eight(kOffsets, 8, 4);
}

void link_q4_k(const Block& block) {
  link_scales_and_minima(block);
  block.link_runs(4, 0, 16);
}

void link_q5_k(const Block& block) {
  link_scales_and_minima(block);
  block.link_runs(1, 4, 16);
  block.link_runs(4, 0, 48);
}

void link_q6_k(const Block& block) {
  block.link_runs(4, 0, 0, 64);
  block.link_runs(2, 4, 128);
  block.link_scales(8, 16, 192);
  block.link_half(kScales.shared, 208);
}

void link_iq4_xs(const Block& block) {
  block.link_half(kScales.shared, 0);
  for (int group = 0; group < 8; ++group) link_top_of_scale(block, group, 2, 2 * group);
  block.link_scales(4, 8, 4);
  block.link_runs(4, 0, 8, 16);
}

constexpr Factor kBytes = Factor::kScaledBytes;
constexpr Factor kNibbles = Factor::kScaledNibbles;

}  // namespace

constinit const Format kQ2K = gguf_format<link_q2_k, 256, 84, Coding{Codes::k2Bit, 16, kNibbles, kNibbles}>("q2_k");
constinit const Format kQ3K = gguf_format<link_q3_k, 256, 110, Coding{Codes::k3Bit, 16, kBytes}>("q3_k");
constinit const Format kQ4K = gguf_format<link_q4_k, 256, 144, Coding{Codes::k4Bit, 32, kBytes, kBytes}>("q4_k");
constinit const Format kQ5K = gguf_format<link_q5_k, 256, 176, Coding{Codes::k5Bit, 32, kBytes, kBytes}>("q5_k");
constinit const Format kQ6K = gguf_format<link_q6_k, 256, 210, Coding{Codes::k6Bit, 16, kBytes}>("q6_k");
constinit const Format kIq4Xs = gguf_format<link_iq4_xs, 256, 136, Coding{Codes::kIq4, 32, kBytes}>("iq4_xs");

}  // namespace symfuse::detail
