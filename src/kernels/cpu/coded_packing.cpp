// Packs coded weights, as coded_table.h describes.

#include <algorithm>
#include <cstring>

#include "kernels/cpu/panels.h"

namespace symfuse::detail {
namespace {

int bits_of(Codes codes) { return kBitsOfCodes[static_cast<int>(codes)]; }

int bits_of(Factor type) {
  if (type == Factor::kNone) return 0;
  if (type == Factor::kFp32) return 32;
  if (type == Factor::kFp16 || type == Factor::kBf16) return 16;
  return type == Factor::kScaledNibbles ? 4 : 8;
}

int64_t shared_bytes(Factor type) { return type == Factor::kScaledBytes || type == Factor::kScaledNibbles ? 2 : 0; }

/// For each column of a stage.
int64_t factor_bytes(Factor type, int64_t groups) {
  const int64_t bits = bits_of(type) * groups;
  return shared_bytes(type) + (bits_of(type) >= 16 ? bits / 8 : round_up(bits, 32) / 8);
}

/// One column of some lines.
struct Lane {
  std::byte* lines;
  int64_t column;
  int64_t columns;

  /// In a run of `Word`s for each column.
  template <class Word>
  void put(int64_t run, Word word) const {
    std::memcpy(lines + (run * columns + column) * sizeof(Word), &word, sizeof word);
  }
  /// As float products want their codes.
  void put_split(int64_t line, std::uint32_t word) const {
    const Lane four{lines + 4 * (line * columns + (column & -4)), column & 3, 4};
    four.put(0, static_cast<std::uint16_t>(word));
    four.put(1, static_cast<std::uint16_t>(word >> 16));
  }
  Lane after(int64_t bytes_per_column) const { return {lines + bytes_per_column * columns, column, columns}; }
};

void pack_factors(Lane lane, Factor type, int groups, const Stage::Factors& factors) {
  if (shared_bytes(type) > 0) lane.put(0, factors.shared);
  lane = lane.after(shared_bytes(type));
  const int bits = bits_of(type);
  if (bits == 0) return;
  if (bits == 16) {
    for (int group = 0; group < groups; ++group) lane.put(group, static_cast<std::uint16_t>(factors.bits[group]));
    return;
  }
  for (int line = 0, group = 0; group < groups; ++line) {
    std::uint32_t word = 0;
    for (int bit = 0; bit < 32 && group < groups; bit += bits)
      word |= (factors.bits[group++] & ~0U >> (32 - bits)) << bit;
    lane.put(line, word);
  }
}

template <int kBits, int kPlaneBits, bool kSplitLanes>
void pack_plane(const Lane& lane, const std::uint32_t (&steps)[kBlockSteps]) {
  if constexpr ((kBits & kPlaneBits) != 0) {
    constexpr int kBelow = kBits & -2 * kPlaneBits;
    constexpr int kStepsPerLine = 8 / kPlaneBits;
    constexpr std::uint32_t kMask = ((1U << kPlaneBits) - 1) * 0x01010101U;
    for (int line = 0; line < kPlaneBits; ++line) {
      std::uint32_t word = 0;
      for (int i = 0; i < kStepsPerLine; ++i)
        word |= (steps[line * kStepsPerLine + i] >> kBelow & kMask) << i * kPlaneBits;
      kSplitLanes ? lane.put_split(kBelow + line, word) : lane.put(kBelow + line, word);
    }
  }
}

template <int kBits, bool kSplitLanes>
void pack_planes(Lane lane, const std::uint8_t* codes, int64_t blocks) {
  for (; blocks > 0; --blocks, codes += kBlockInputs, lane = lane.after(int64_t{4} * kBits)) {
    std::uint32_t steps[kBlockSteps];
    std::memcpy(steps, codes, sizeof steps);
    pack_plane<kBits, 8, kSplitLanes>(lane, steps);
    pack_plane<kBits, 4, kSplitLanes>(lane, steps);
    pack_plane<kBits, 2, kSplitLanes>(lane, steps);
    pack_plane<kBits, 1, kSplitLanes>(lane, steps);
  }
}

/// Swaps the nibbles of e4m3 codes, and returns the blocks to be marked. Kernels do not look for NaN among the codes,
/// so its group's scale takes it over, for `is_finite` to see: all ones is NaN in every type.
std::byte prepare_e4m3(Stage& stage, int64_t inputs, int group) {
  std::byte marks{};
  for (int64_t first = 0; first < kStageInputs; first += kSmallestGroup) {
    std::uint8_t least = 127;
    std::uint8_t most = 0;
    for (std::uint8_t& code : std::span<std::uint8_t, kSmallestGroup>(stage.codes + first, kSmallestGroup)) {
      least = std::min<std::uint8_t>(least, code & 127);
      most = std::max<std::uint8_t>(most, code & 127);
      code = code << 4 | code >> 4;
    }
    if (most == 127) stage.scales.bits[first / group] = ~0U;
    // What pads the depth meets zeros, and what pads the outputs is never read, so their values do not matter.
    if (least < 8 && first < inputs) marks |= std::byte{1} << first / kBlockInputs;
  }
  return marks;
}

template <bool kSplitLanes>
constexpr void (*kPackersByBits[])(Lane, const std::uint8_t*, int64_t) = {nullptr,
                                                                          nullptr,
                                                                          pack_planes<2, kSplitLanes>,
                                                                          pack_planes<3, kSplitLanes>,
                                                                          pack_planes<4, kSplitLanes>,
                                                                          pack_planes<5, kSplitLanes>,
                                                                          pack_planes<6, kSplitLanes>,
                                                                          nullptr,
                                                                          pack_planes<8, kSplitLanes>};

}  // namespace

CodedPanels::CodedPanels(const KernelTable& table, Coding coding, int64_t depth, bool quantize_activations,
                         const Caches& caches)
    : table_(&table),
      coding_(coding),
      encoding_(quantize_activations && table.coded_int8->by_codes[static_cast<int>(coding.codes)].pack != nullptr
                    ? Encoding::kInt8Blocks
                    : Encoding::kFloats),
      depth_(depth),
      groups_(kStageInputs / coding.group),
      offsets_at_(table.panel_columns * factor_bytes(coding.scales, groups_)),
      codes_at_(offsets_at_ +
                table.panel_columns * (coding.codes == Codes::kE4m3 ? 4 : factor_bytes(coding.offsets, groups_))),
      block_bytes_(int64_t{4} * table.panel_columns * bits_of(coding.codes)),
      expanded_bytes_(std::clamp(caches.l1 / 2, kMostExpandedBytes / 2, kMostExpandedBytes)),
      pass_bytes_(caches.l2 / 2) {}

int64_t CodedPanels::panel_bytes() const {
  return ceil_div(depth_, kStageInputs) * codes_at_ + ceil_div(depth_, kBlockInputs) * block_bytes_;
}

void CodedPanels::pack(const PanelPlace& place, const Matrix& matrix, Outputs outputs, std::byte* /*scratch*/) const {
  const int64_t columns = table_->panel_columns;
  const auto pack_codes =
      (encoding_ == Encoding::kFloats ? kPackersByBits<true> : kPackersByBits<false>)[bits_of(coding_.codes)];
  for (int64_t column = 0; column < columns; ++column) {
    std::byte* lines = place.panel;
    const Stage blank = column < outputs.count ? matrix.blank_stage(outputs[column]) : Stage{};
    for (int64_t first = 0; first < depth_; first += kStageInputs, lines += stage_bytes()) {
      const Range inputs = Range{0, depth_}.part(first, kStageInputs);
      Stage stage = blank;
      if (column < outputs.count) matrix.format->read(matrix, outputs[column], inputs, stage);
      if (coding_.codes == Codes::kE4m3) {
        const std::byte marks = prepare_e4m3(stage, column < outputs.count ? inputs.count : 0, coding_.group);
        lines[offsets_at_] = column == 0 ? marks : lines[offsets_at_] | marks;
      }
      pack_factors({lines, column, columns}, coding_.scales, groups_, stage.scales);
      pack_factors({lines + offsets_at_, column, columns}, coding_.offsets, groups_, stage.offsets);
      pack_codes({lines + codes_at_, column, columns}, stage.codes, ceil_div(inputs.count, kBlockInputs));
    }
  }
}

}  // namespace symfuse::detail
