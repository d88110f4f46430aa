// GGUF's types with blocks of 256. A block is a stage, and its groups have small scales under its fp16 one.

#include "kernels/formats/gguf_blocks.h"

namespace symfuse::detail {
namespace {

/// GGUF subtracts its minima, and offsets are added.
void link_negated_half(std::uint16_t& half, auto* bytes) {
  link_biased(half, 0x8000, bytes, [&] { link_half(half, bytes); });
}

constexpr auto kQ2kBlock = [](auto* __restrict block, int /*index*/, Stage& stage) {
  for (int group = 0; group < 16; ++group) {
    link<4>(stage.scales.bits[group], 0, block[group], 0);
    link<4>(stage.offsets.bits[group], 0, block[group], 4);
  }
  link_runs<2>(stage.codes, 0, block + 16);
  link_half(stage.scales.shared, block + 80);
  link_negated_half(stage.offsets.shared, block + 82);
};

constexpr auto kQ3kBlock = [](auto* __restrict block, int /*index*/, Stage& stage) {
  link_runs<1>(stage.codes, 2, block);
  link_runs<2>(stage.codes, 0, block + 32);
  _Pragma("GCC unroll 16") for (int group = 0; group < 16; ++group) {
    std::uint32_t& scale = stage.scales.bits[group];
    link_biased(scale, 32, block, [&] {
      link<4>(scale, 0, block[96 + group % 8], group / 8 * 4);
      link<2>(scale, 4, block[104 + group % 4], group / 4 * 2);
    });
  }
  link_half(stage.scales.shared, block + 108);
};

/// The 16 bytes that Q4_K and Q5_K begin with: two fp16, and eight scales and minima of 6 bits.
void link_scales_and_minima(auto* __restrict block, Stage& stage) {
  link_half(stage.scales.shared, block);
  link_negated_half(stage.offsets.shared, block + 2);
  const auto link_eight = [&](std::uint32_t* values, auto* own, int shift) {
    for (int i = 0; i < 4; ++i) {
      link<6>(values[i], 0, own[i], 0);
      link<2>(values[4 + i], 4, own[i], 6);
      link<4>(values[4 + i], 0, block[12 + i], shift);
    }
  };
  link_eight(stage.scales.bits, block + 4, 0);
  link_eight(stage.offsets.bits, block + 8, 4);
}

constexpr auto kQ4kBlock = [](auto* __restrict block, int /*index*/, Stage& stage) {
  link_scales_and_minima(block, stage);
  link_runs<4>(stage.codes, 0, block + 16);
};

constexpr auto kQ5kBlock = [](auto* __restrict block, int /*index*/, Stage& stage) {
  link_scales_and_minima(block, stage);
  link_runs<1>(stage.codes, 4, block + 16);
  link_runs<4>(stage.codes, 0, block + 48);
};

constexpr auto kQ6kBlock = [](auto* __restrict block, int /*index*/, Stage& stage) {
  link_runs<4, 64>(stage.codes, 0, block);
  link_runs<2>(stage.codes, 4, block + 128);
  link_factors<8, 16>(stage.scales, block + 192);
  link_half(stage.scales.shared, block + 208);
};

constexpr auto kIq4XsBlock = [](auto* __restrict block, int /*index*/, Stage& stage) {
  link_half(stage.scales.shared, block);
  _Pragma("GCC unroll 8") for (int group = 0; group < 8; ++group) {
    std::uint32_t& scale = stage.scales.bits[group];
    link_biased(scale, 32, block, [&] {
      link<2>(scale, 4, block[2 + group / 4], group % 4 * 2);
      link<4>(scale, 0, block[4 + group / 2], group % 2 * 4);
    });
  }
  link_runs<4, 16>(stage.codes, 0, block + 8);
};

constexpr Factor kBytes = Factor::kScaledBytes;
constexpr Factor kNibbles = Factor::kScaledNibbles;

}  // namespace

constinit const Format kQ2K = gguf_format<kQ2kBlock, 256, 84, Coding{Codes::k2Bit, 16, kNibbles, kNibbles}>("q2_k");
constinit const Format kQ3K = gguf_format<kQ3kBlock, 256, 110, Coding{Codes::k3Bit, 16, kBytes}>("q3_k");
constinit const Format kQ4K = gguf_format<kQ4kBlock, 256, 144, Coding{Codes::k4Bit, 32, kBytes, kBytes}>("q4_k");
constinit const Format kQ5K = gguf_format<kQ5kBlock, 256, 176, Coding{Codes::k5Bit, 32, kBytes, kBytes}>("q5_k");
constinit const Format kQ6K = gguf_format<kQ6kBlock, 256, 210, Coding{Codes::k6Bit, 16, kBytes}>("q6_k");
constinit const Format kIq4Xs = gguf_format<kIq4XsBlock, 256, 136, Coding{Codes::kIq4, 32, kBytes}>("iq4_xs");

}  // namespace symfuse::detail
