#include "kernels/cpu/stage_layout.h"

#include <cstring>

#include "kernels/formats/trits.h"

namespace symfuse::detail {
namespace {

using Kind = Piece::Kind;

constexpr int kFoldedSteps = 5;

std::uint8_t* step_of(Stage& stage, int64_t block, int64_t step) {
  return stage.codes + block * kBlockInputs + 4 * step;
}

}  // namespace

StageLayout::StageLayout(Coding coding, int columns, int codes_at, bool for_floats) : columns_(columns) {
  add_factors(stage_bits::kScales, coding.scales, kStageInputs / coding.group);
  add_factors(stage_bits::kOffsets, coding.offsets, kStageInputs / coding.group);
  factor_pieces_ = pieces_.size();
  end_ = codes_at;
  const CodeKind& kind = kind_of(coding.codes);
  for (int first = 0; first < kStageInputs; first += kBlockInputs) {
    if (kind.storage == CodeKind::Storage::kTrits) {
      add_trits(first);
    } else if (kind.storage == CodeKind::Storage::kCodebook) {
      add_indices(kind.book, first);
    } else {
      add_planes(kind, first, for_floats ? Kind::kSplitLine : Kind::kLine);
    }
  }
}

int StageLayout::add(Piece piece) {
  pieces_.push_back(piece);
  return 32 * static_cast<int>(pieces_.size() - 1);
}

int StageLayout::append(Kind kind, int count) {
  const int first = 32 * static_cast<int>(pieces_.size());
  for (int i = 0; i < count; ++i, end_ += columns_ * (kind == Kind::kBytes ? 1 : kind == Kind::kHalves ? 2 : 4))
    add({kind, end_});
  return first;
}

void StageLayout::add_factors(stage_bits::Factors factors, Factor type, int groups) {
  if (is_shared(type)) wiring_.link(append(Kind::kHalves), factors.shared, 16);
  const int bits = bits_of(type);
  const int step = bits == 16 ? 32 : bits;
  const int first = append(bits == 16 ? Kind::kHalves : Kind::kLine, (groups * step + 31) / 32);
  for (int group = 0; group < groups; ++group) wiring_.link(first + group * step, factors[group], bits);
}

void StageLayout::add_planes(const CodeKind& kind, int first_input, Kind lines) {
  const int first = append(lines, kind.bits);
  for (int i = 0; i < kBlockInputs; ++i) {
    const int code = stage_bits::code(first_input + i);
    if (kind.storage == CodeKind::Storage::kFloats) {
      wiring_.link(first + 8 * i, code + 4, 4);
      wiring_.link(first + 8 * i + 4, code, 4);
      continue;
    }
    for (int plane = 8, below = 0; plane > 0; below += kind.bits & plane, plane /= 2) {
      const int position = i / 4 * plane;
      wiring_.link(first + 32 * (below + position / 8) + i % 4 * 8 + position % 8, code + below, kind.bits & plane);
    }
  }
}

void StageLayout::add_trits(int first_input) {
  wiring_.link(append(Kind::kLine), stage_bits::code(first_input), 32);
  for (int step = kFoldedSteps; step < kBlockSteps; ++step) {
    const int byte = append(Kind::kBytes);
    for (int i = 0; i < 4; ++i) wiring_.link(byte + 2 * i, stage_bits::code(first_input + 4 * step + i), 2);
  }
}

void StageLayout::add_indices(const Codebook& book, int first_input) {
  if (book.has_signs) {
    const int line = append(Kind::kLine);
    for (int i = 0; i < kBlockInputs; ++i)
      wiring_.link(line + i % 4 * 8 + i / 4 % 2 * 4 + i / 8, stage_bits::sign(first_input + i));
  }
  const int entries = kBlockInputs / book.inputs;
  const int bits = book.index_bits;
  for (int entry = 0; entry < entries; entry += 2) {
    const int pair = add({Kind::kIndices, end_ + entry * bits / 2, bits, entries * bits / 2});
    for (int i = 0; i < 2; ++i)
      wiring_.link(pair + 16 * i, stage_bits::index(first_input / book.inputs + entry + i), bits);
  }
  end_ += columns_ * entries * bits / 8;
}

void fold_first_steps(Stage& stage) {
  std::uint8_t runs[kFoldedSteps][kStageBlocks][4];
  std::uint8_t fractions[kStageBlocks][4];
  for (int step = 0; step < kFoldedSteps; ++step) {
    for (int block = 0; block < kStageBlocks; ++block) std::memcpy(runs[step][block], step_of(stage, block, step), 4);
  }
  fold_trits<sizeof fractions, kFoldedSteps>(reinterpret_cast<std::uint8_t*>(fractions),
                                             reinterpret_cast<std::uint8_t*>(runs));
  for (int block = 0; block < kStageBlocks; ++block) std::memcpy(step_of(stage, block, 0), fractions[block], 4);
}

void spread_first_steps(Stage& stage) {
  std::uint8_t runs[kFoldedSteps][kStageBlocks][4];
  std::uint8_t fractions[kStageBlocks][4];
  for (int block = 0; block < kStageBlocks; ++block) std::memcpy(fractions[block], step_of(stage, block, 0), 4);
  spread_trits<sizeof fractions, kFoldedSteps>(reinterpret_cast<std::uint8_t*>(runs),
                                               reinterpret_cast<std::uint8_t*>(fractions));
  for (int step = 0; step < kFoldedSteps; ++step) {
    for (int block = 0; block < kStageBlocks; ++block) std::memcpy(step_of(stage, block, step), runs[step][block], 4);
  }
}

}  // namespace symfuse::detail
