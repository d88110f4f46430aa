#include "kernels/cpu/coded_packer.h"

#include <algorithm>
#include <cstring>

namespace symfuse::detail {
namespace {

/// From the bytes of a row to its quads.
Wiring wire_quads(int bytes) {
  Wiring wiring;
  for (int first = 0; first < bytes; first += kQuadBytes)
    wiring.link(8 * first, 8 * std::min(first, bytes - kQuadBytes), 8 * kQuadBytes);
  return wiring;
}

/// Prefetching skips the pages of a file that are not mapped yet, and a panel has more rows than the processor would
/// follow by itself. So they are read from front to back first, which costs little if they are in the cache.
void read_into_cache(RowPlaces rows, int64_t count, int64_t bytes) {
  for (int64_t row = 0; row < count; ++row) {
    const volatile std::byte* const first = rows[row];
    for (int64_t byte = 0; byte < bytes; byte += kCacheLine) [[maybe_unused]] const std::byte value = first[byte];
  }
}

}  // namespace

void CodedPacker::Program::set(Wiring given, int64_t count) {
  wiring = std::move(given);
  for (int index = 0; index < count; ++index) words.push_back(wiring.word(index));
}

CodedPacker::CodedPacker(const CodedPanels& panels, const Matrix& example)
    : panels_(panels),
      format_(*example.format),
      is_wired_(example.is_wired()),
      columns_(panels.table_->panel_columns),
      row_bytes_(static_cast<int>(is_wired_ ? format_.bytes_of({0, kStageInputs}).count : sizeof(Stage))),
      layout_(panels.coding_, columns_, static_cast<int>(panels.codes_at_), panels.encoding_ == Encoding::kFloats) {
  const Wiring from_rows = is_wired_ ? format_.wiring().then(layout_.wiring()) : layout_.wiring();
  packing_.set(wire_quads(row_bytes_).reversed().then(from_rows), std::ssize(layout_.pieces()));
}

StageArgs CodedPacker::args_for(const std::byte* panel, int64_t stage, const Program& program,
                                std::byte* scratch) const {
  const std::span pieces = layout_.pieces(ceil_div(panels_.inputs_of(stage).count, kBlockInputs));
  std::byte* const place = const_cast<std::byte*>(panel) + stage * panels_.stage_bytes();
  return {.rows = scratch,
          .row_stride = sizeof(Stage),
          .row_bytes = row_bytes_,
          .stage = place,
          .pieces = pieces.data(),
          .piece_count = static_cast<int>(pieces.size()),
          .is_short = pieces.size() < layout_.pieces().size(),
          .wiring = program.words.data(),
          .later_rows = as_number(scratch),
          .later_stage = as_number(place) + panels_.stage_bytes()};
}

/// Each stage prefetches a share of the next panel's rows.
void CodedPacker::use_own_rows(StageArgs& args, int64_t stage, RowPlaces rows) const {
  args.rows = rows.first + stage * row_bytes_;
  args.row_stride = rows.stride;
  args.later_rows = as_number(rows.first) + columns_ * (rows.stride + stage * row_bytes_);
}

void CodedPacker::pack(std::byte* panel, const Matrix& matrix, Outputs outputs, std::byte* scratch) const {
  auto* const stages = new (scratch) Stage[2 * kColumnStep];
  Stage* const blanks = stages + kColumnStep;
  for (int64_t i = 0; !is_wired_ && i < outputs.count; ++i) blanks[i] = matrix.blank_stage(outputs[i]);
  for (int64_t stage = 0; stage * kStageInputs < panels_.depth_; ++stage) {
    const Range inputs = panels_.inputs_of(stage);
    StageArgs args = args_for(panel, stage, packing_, scratch);
    if (is_wired_ && outputs.count == columns_ && inputs.count == kStageInputs) {
      const RowPlaces rows{const_cast<std::byte*>(matrix.data.at(outputs[0])), outputs.step * matrix.data.row_stride};
      if (stage == 0) read_into_cache(rows, columns_, format_.bytes_of({0, panels_.depth_}).count);
      use_own_rows(args, stage, rows);
    } else {
      read_stages(stages, matrix, outputs, inputs, blanks);
    }
    panels_.table_->pack_stage(args);
    if (panels_.has_marks()) mark_floats(args.stage, ceil_div(inputs.count, kBlockInputs));
  }
}

/// Wired blocks are only copied there, to be padded with zeros.
void CodedPacker::read_stages(Stage* stages, const Matrix& matrix, Outputs outputs, Range inputs,
                              const Stage* blanks) const {
  for (int64_t i = 0; i < columns_; ++i) {
    stages[i] = is_wired_ || i >= outputs.count ? Stage{} : blanks[i];
    if (i >= outputs.count) continue;
    if (is_wired_) {
      const Range bytes = format_.bytes_of(inputs);
      std::memcpy(&stages[i], matrix.data.at(outputs[i], bytes.first), bytes.count);
    } else {
      format_.read(matrix, outputs[i], inputs, stages[i]);
      if (has_trits()) fold_first_steps(stages[i]);
    }
  }
}

void CodedPacker::mark_floats(std::byte* stage, int64_t blocks) const {
  constexpr std::uint8_t kExponent = 0x87;  // With the nibbles swapped.
  constexpr std::uint8_t kMagnitude = 0xf7;
  FloatMarks marks{};
  for (int64_t block = 0; block < blocks; ++block) {
    const auto* const codes = reinterpret_cast<std::uint8_t*>(stage + panels_.codes_at_ + block * panels_.block_bytes_);
    std::uint8_t least = kExponent;
    std::uint8_t most = 0;
    for (int64_t i = 0; i < panels_.block_bytes_; ++i) {
      least = std::min<std::uint8_t>(least, codes[i] & kExponent);
      most = std::max<std::uint8_t>(most, codes[i] & kMagnitude);
    }
    marks.tiny |= (least == 0 ? 1 : 0) << block;
    marks.nan |= (most == kMagnitude ? 1 : 0) << block;
  }
  std::memcpy(stage + panels_.offsets_at_, &marks, sizeof marks);
}

void CodedPacker::unpack(const std::byte* panel, Range columns, RowPlaces rows, std::byte* scratch) const {
  std::call_once(first_unpacking_, [&] {
    const Wiring quads = wire_quads(row_bytes_);
    unpacking_.set(packing_.wiring.reversed().then(quads.reversed()).then(quads), round_up(row_bytes_, kQuadBytes) / 4);
  });
  auto* const stages = new (scratch) Stage[kColumnStep];
  for (int64_t stage = 0; stage * kStageInputs < panels_.depth_; ++stage) {
    const Range inputs = panels_.inputs_of(stage);
    const bool is_direct = is_wired_ && columns.count == columns_ && inputs.count == kStageInputs;
    StageArgs args = args_for(panel, stage, unpacking_, scratch);
    if (is_direct) use_own_rows(args, stage, rows);
    panels_.table_->unpack_stage(args);
    const Range bytes = format_.bytes_of(inputs);
    for (int64_t i = 0; !is_direct && i < columns.count; ++i) {
      Stage& own = stages[columns.first + i];
      if (has_trits()) spread_first_steps(own);
      is_wired_ ? void(std::memcpy(rows[i] + bytes.first, &own, bytes.count))
                : format_.write(rows[i] + bytes.first, own);
    }
  }
}

}  // namespace symfuse::detail
