#pragma once

#include <mutex>

#include "kernels/cpu/panels.h"
#include "kernels/cpu/stage_layout.h"

namespace symfuse::detail {

/// Fills coded panels from the matrices of one format, and reads GGUF's back. Blocks that have a wiring go straight
/// from their rows to the panel. Other formats are read into a `Stage` for each column first.
class CodedPacker {
 public:
  CodedPacker(const CodedPanels& panels, const Matrix& example);

  /// Matrices of one kind may still come in different forms, such as blocks and floats to be quantized.
  bool reads(const Matrix& matrix) const { return matrix.format == &format_ && matrix.is_wired() == is_wired_; }

  /// It overwrites whatever was there. `scratch` is a thread pool's.
  void pack(std::byte* panel, const Matrix& matrix, Outputs outputs, std::byte* scratch) const;
  void unpack(const std::byte* panel, Range columns, RowPlaces rows, std::byte* scratch) const;

 private:
  /// A wiring, with its words as the kernels take them.
  struct Program {
    void set(Wiring given, int64_t count);

    Wiring wiring;
    std::vector<WiredWord> words;
  };

  bool has_trits() const { return kind_of(panels_.coding_.codes).storage == CodeKind::Storage::kTrits; }
  /// For rows that lie in `scratch`, each in the place of a `Stage`.
  StageArgs args_for(const std::byte* panel, int64_t stage, const Program& program, std::byte* scratch) const;
  void use_own_rows(StageArgs& args, int64_t stage, RowPlaces rows) const;
  void read_stages(Stage* stages, const Matrix& matrix, Outputs outputs, Range inputs, const Stage* blanks) const;
  void mark_floats(std::byte* stage, int64_t blocks) const;

  const CodedPanels panels_;
  const Format& format_;
  const bool is_wired_;
  const int columns_;
  const int row_bytes_;  ///< Of a stage.
  const StageLayout layout_;
  Program packing_;
  mutable std::once_flag first_unpacking_;
  mutable Program unpacking_;
};

}  // namespace symfuse::detail
