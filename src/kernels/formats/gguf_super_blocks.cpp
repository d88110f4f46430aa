// GGUF's types with blocks of 256. A block is a stage, and its groups have small scales under its fp16 one.

#include "kernels/formats/readers.h"

namespace symfuse::detail {
namespace {

/// GGUF subtracts its minima, and offsets are added.
std::uint16_t negated_half(Bytes from) { return load_half(from) ^ 0x8000; }

/// Adds `kBits` bits to each code, at `position`. Each run of `kRun` bytes holds those of as many runs of codes as fit.
template <int kBits, int64_t kRun = 32>
void add_bits(Stage& stage, Bytes bytes, int position) {
  constexpr int kRunsPerByte = 8 / kBits;
  for (int run = 0; run < kStageInputs / kRun; ++run) {
    const Bytes from = bytes + run / kRunsPerByte * kRun;
    std::uint8_t* __restrict const codes = stage.codes + run * kRun;
    const int shift = run % kRunsPerByte * kBits;
    for (int i = 0; i < kRun; ++i) codes[i] |= (from[i] >> shift & ((1 << kBits) - 1)) << position;
  }
}

void read_q2_k(Bytes block, int /*index*/, Stage& stage) {
  for (int group = 0; group < 16; ++group) {
    stage.scales.bits[group] = block[group] & 15;
    stage.offsets.bits[group] = block[group] >> 4;
  }
  add_bits<2>(stage, block + 16, 0);
  stage.scales.shared = load_half(block + 80);
  stage.offsets.shared = negated_half(block + 82);
}

void read_q3_k(Bytes block, int /*index*/, Stage& stage) {
  add_bits<1>(stage, block, 2);
  add_bits<2>(stage, block + 32, 0);
  const Bytes scales = block + 96;
  for (int group = 0; group < 16; ++group) {
    const int low = scales[group % 8] >> group / 8 * 4 & 15;
    const int high = scales[8 + group % 4] >> group / 4 * 2 & 3;
    stage.scales.bits[group] = static_cast<std::uint8_t>((high << 4 | low) - 32);
  }
  stage.scales.shared = load_half(block + 108);
}

/// The 16 bytes that Q4_K and Q5_K begin with: two fp16, and eight scales and minima of 6 bits.
void read_scales_and_minima(Bytes block, Stage& stage) {
  stage.scales.shared = load_half(block);
  stage.offsets.shared = negated_half(block + 2);
  const Bytes scales = block + 4;
  const Bytes minima = block + 8;
  const Bytes low_bits = block + 12;
  for (int i = 0; i < 4; ++i) {
    stage.scales.bits[i] = scales[i] & 63;
    stage.offsets.bits[i] = minima[i] & 63;
    stage.scales.bits[4 + i] = scales[i] >> 6 << 4 | (low_bits[i] & 15);
    stage.offsets.bits[4 + i] = minima[i] >> 6 << 4 | low_bits[i] >> 4;
  }
}

void read_q4_k(Bytes block, int /*index*/, Stage& stage) {
  read_scales_and_minima(block, stage);
  add_bits<4>(stage, block + 16, 0);
}

void read_q5_k(Bytes block, int /*index*/, Stage& stage) {
  read_scales_and_minima(block, stage);
  add_bits<1>(stage, block + 16, 4);
  add_bits<4>(stage, block + 48, 0);
}

void read_q6_k(Bytes block, int /*index*/, Stage& stage) {
  add_bits<4, 64>(stage, block, 0);
  add_bits<2>(stage, block + 128, 4);
  for (int group = 0; group < 16; ++group) stage.scales.bits[group] = block[192 + group];
  stage.scales.shared = load_half(block + 208);
}

void read_iq4_xs(Bytes block, int /*index*/, Stage& stage) {
  stage.scales.shared = load_half(block);
  for (int group = 0; group < 8; ++group) {
    const int high = load_half(block + 2) >> 2 * group & 3;
    const int low = block[4 + group / 2] >> group % 2 * 4 & 15;
    stage.scales.bits[group] = static_cast<std::uint8_t>((high << 4 | low) - 32);
  }
  add_bits<4, 16>(stage, block + 8, 0);
}

template <Coding kCoding, void (*kRead)(Bytes, int, Stage&)>
constexpr Format super_blocks(std::string_view name, int64_t bytes) {
  return {{name, 256, bytes}, check_gguf<kCoding>, read_gguf<kRead>};
}

constexpr Factor kBytes = Factor::kScaledBytes;
constexpr Factor kNibbles = Factor::kScaledNibbles;

}  // namespace

constinit const Format kQ2K = super_blocks<Coding{Codes::k2Bit, 16, kNibbles, kNibbles}, read_q2_k>("q2_k", 84);
constinit const Format kQ3K = super_blocks<Coding{Codes::k3Bit, 16, kBytes}, read_q3_k>("q3_k", 110);
constinit const Format kQ4K = super_blocks<Coding{Codes::k4Bit, 32, kBytes, kBytes}, read_q4_k>("q4_k", 144);
constinit const Format kQ5K = super_blocks<Coding{Codes::k5Bit, 32, kBytes, kBytes}, read_q5_k>("q5_k", 176);
constinit const Format kQ6K = super_blocks<Coding{Codes::k6Bit, 16, kBytes}, read_q6_k>("q6_k", 210);
constinit const Format kIq4Xs = super_blocks<Coding{Codes::kIq4, 32, kBytes}, read_iq4_xs>("iq4_xs", 136);

}  // namespace symfuse::detail
