// GGUF's types whose weights take two to four levels, under one fp16 for each block.

#include "kernels/formats/gguf_blocks.h"
#include "kernels/formats/trits.h"

namespace symfuse::detail {
namespace {

template <int kBits>
void link_block_in_order(const Block& block) {
  block.link_half(block.scale(0), 0);
  block.link_in_order(kBits, 0, 2);
}

void link_tq2_0(const Block& block) {
  block.link_runs(2, 0, 0);
  block.link_half(block.scale(0), 64);
}

template <LinkBlock kLink, int kInputs, int kBlockBytes, Codes kCodes>
constexpr Format few_levels(std::string_view name) {
  return gguf_format<kLink, kInputs, kBlockBytes, Coding{kCodes, kInputs, Factor::kFp16}>(name);
}

// TQ1_0's trits are no runs of bits, so it has no wiring.

constexpr int64_t kTq1Bytes = 54;

void read_tq1_0(const Matrix& matrix, int64_t output, Range inputs, Stage& stage) {
  const auto* block =
      reinterpret_cast<const std::uint8_t*>(matrix.data.at(output, inputs.first / kStageInputs * kTq1Bytes));
  spread_trits<32, 5>(stage.codes, block);
  spread_trits<16, 5>(stage.codes + 160, block + 32);
  spread_trits<4, 4>(stage.codes + 240, block + 48);
  std::memcpy(stage.scales.bits, block + 52, 2);
}

void write_tq1_0(std::byte* blocks, const Stage& stage) {
  auto* const block = reinterpret_cast<std::uint8_t*>(blocks);
  fold_trits<32, 5>(block, stage.codes);
  fold_trits<16, 5>(block + 32, stage.codes + 160);
  fold_trits<4, 4>(block + 48, stage.codes + 240);
  std::memcpy(block + 52, stage.scales.bits, 2);
}

}  // namespace

constinit const Format kQ1_0 = few_levels<link_block_in_order<1>, 128, 18, Codes::kSigns>("q1_0");
constinit const Format kQ2_0 = few_levels<link_block_in_order<2>, 64, 18, Codes::kLow2Bit>("q2_0");
constinit const Format kTq2_0 = few_levels<link_tq2_0, 256, 66, Codes::kLow2Bit>("tq2_0");
constinit const Format kTq1_0{.info = {"tq1_0", kStageInputs, kTq1Bytes},
                              .check = check_gguf<Coding{Codes::kTrits, kStageInputs, Factor::kFp16}>,
                              .read = read_tq1_0,
                              .write = write_tq1_0};

}  // namespace symfuse::detail
