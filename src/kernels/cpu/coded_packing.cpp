// Packs coded weights, and unpacks them.

#include <algorithm>

#include "kernels/cpu/panels.h"
#include "kernels/cpu/stage_lines.h"

namespace symfuse::detail {
namespace {

void swap_nibbles(Stage& stage) {
  for (std::uint8_t& code : stage.codes) code = code << 4 | code >> 4;
}

/// Swaps the nibbles of e4m3 codes, and returns the blocks to be marked. Kernels do not look for NaN among the codes,
/// so its group's scale takes it over, for `is_finite` to see: all ones is NaN in every type.
std::byte prepare_e4m3(Stage& stage, int64_t inputs, int group) {
  std::byte marks{};
  for (int64_t first = 0; first < kStageInputs; first += kSmallestGroup) {
    std::uint8_t least = 127;
    std::uint8_t most = 0;
    for (const std::uint8_t code : std::span<std::uint8_t, kSmallestGroup>(stage.codes + first, kSmallestGroup)) {
      least = std::min<std::uint8_t>(least, code & 127);
      most = std::max<std::uint8_t>(most, code & 127);
    }
    if (most == 127) stage.scales.bits[first / group] = ~0U;
    // What pads the depth meets zeros, and what pads the outputs is never read, so their values do not matter.
    if (least < 8 && first < inputs) marks |= std::byte{1} << first / kBlockInputs;
  }
  swap_nibbles(stage);
  return marks;
}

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
      block_bytes_(int64_t{table.panel_columns} * bits_in_block(kind_of(coding.codes)) / 8),
      expanded_bytes_(std::clamp(caches.l1 / 2, kMostExpandedBytes / 2, kMostExpandedBytes)),
      pass_bytes_(caches.l2 / 2) {}

int64_t CodedPanels::panel_bytes() const {
  return ceil_div(depth_, kStageInputs) * codes_at_ + ceil_div(depth_, kBlockInputs) * block_bytes_;
}

template <class Byte>
void CodedPanels::move_stage(Byte* stage, int64_t column, FourStages& stages, int64_t inputs) const {
  const auto lines_at = [&](int64_t offset) { return Lines<Byte>{stage + offset, column, table_->panel_columns}; };
  const auto& movers = encoding_ == Encoding::kFloats ? kCodeMovers<true, Byte> : kCodeMovers<false, Byte>;
  move_factors(lines_at(0), stages, &Stage::scales, coding_.scales, groups_);
  move_factors(lines_at(offsets_at_), stages, &Stage::offsets, coding_.offsets, groups_);
  movers[static_cast<int>(coding_.codes)](lines_at(codes_at_), stages, ceil_div(inputs, kBlockInputs));
}

void CodedPanels::pack(const PanelPlace& place, const Matrix& matrix, Outputs outputs, std::byte* /*scratch*/) const {
  for (int64_t column = 0; column < table_->panel_columns; column += 4) {
    const int64_t count = std::clamp<int64_t>(outputs.count - column, 0, 4);
    FourStages blank{};
    for (int64_t i = 0; i < count; ++i) blank[i] = matrix.blank_stage(outputs[column + i]);
    std::byte* lines = place.panel;
    for (int64_t first = 0; first < depth_; first += kStageInputs, lines += stage_bytes()) {
      const Range inputs = Range{0, depth_}.part(first, kStageInputs);
      FourStages stages = blank;
      for (int64_t i = 0; i < count; ++i) matrix.format->read(matrix, outputs[column + i], inputs, stages[i]);
      if (coding_.codes == Codes::kE4m3) {
        std::byte& marks = lines[offsets_at_];
        if (column == 0) marks = {};
        for (int64_t i = 0; i < count; ++i) marks |= prepare_e4m3(stages[i], inputs.count, coding_.group);
      }
      move_stage(lines, column, stages, inputs.count);
    }
  }
}

void CodedPanels::unpack(const std::byte* panel, Range columns, const Format& format, RowPlaces rows) const {
  for (int64_t column = columns.first / 4 * 4; column < columns.end(); column += 4) {
    const Range wanted = columns.within({column, 4});
    const std::byte* lines = panel;
    for (int64_t first = 0; first < depth_; first += kStageInputs, lines += stage_bytes()) {
      const Range inputs = Range{0, depth_}.part(first, kStageInputs);
      FourStages stages{};
      move_stage(lines, column, stages, inputs.count);
      for (int64_t each = wanted.first; each < wanted.end(); ++each) {
        if (coding_.codes == Codes::kE4m3) swap_nibbles(stages[each - column]);
        format.write(rows[each - columns.first], inputs, stages[each - column]);
      }
    }
  }
}

}  // namespace symfuse::detail
