#pragma once

#include <vector>

#include "kernels/cpu/coded_table.h"
#include "kernels/formats/stage_bits.h"
#include "kernels/formats/wiring.h"

namespace symfuse::detail {

/// The layout that coded_table.h describes: the pieces of a stage in a panel, and the way to them from a `Stage`.
class StageLayout {
 public:
  /// The codes begin `codes_at` bytes into the stage.
  StageLayout(Coding coding, int columns, int codes_at, bool for_floats);

  const Wiring& wiring() const { return wiring_; }
  /// Those of a stage with this many blocks.
  std::span<const Piece> pieces(int64_t blocks = kStageBlocks) const {
    return std::span(pieces_).first(factor_pieces_ + (pieces_.size() - factor_pieces_) / kStageBlocks * blocks);
  }

 private:
  /// These return the first bit of the first new piece.
  int add(Piece piece);
  int append(Piece::Kind kind, int count = 1);

  void add_factors(stage_bits::Factors factors, Factor type, int groups);
  void add_planes(const CodeKind& kind, int first_input, Piece::Kind lines);
  void add_trits(int first_input);
  void add_indices(const Codebook& book, int first_input);

  int columns_;
  int end_ = 0;
  std::size_t factor_pieces_ = 0;
  std::vector<Piece> pieces_;
  Wiring wiring_;
};

/// A wiring cannot work out the fractions that a panel has for trits. This puts them into the first step of each block,
/// where the layout expects them.
void fold_first_steps(Stage& stage);
void spread_first_steps(Stage& stage);

}  // namespace symfuse::detail
