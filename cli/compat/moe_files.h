#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "moe/inputs.h"
#include "raw_files.h"

namespace symfuse::cli {

/// The names and layouts of one PE's MoE files.
class MoeFiles {
 public:
  /// --data, or else the variable INPUT_PATH.
  static std::optional<std::filesystem::path> input_folder(const JobFlags& flags);

  /// --out, or else ./out if there are input files.
  static std::optional<std::filesystem::path> output_folder(const JobFlags& flags);

  static std::string output_name(int pe);

  MoeFiles(std::filesystem::path folder, const MoeFlags& flags, int pe, int pes);

  /// Checks the size of every input, and of the golden file if it is there and wanted.
  void check() const;

  MoeInputs read() const;
  RawFile golden() const;

 private:
  struct MatrixFiles {
    RawFile data;
    std::optional<RawFile> scales;
    Dims shape;  ///< Of the stored matrices, before padding.
  };

  RawFile input(const std::string& stem, DType type, const Dims& shape) const;
  MatrixFiles matrix_files(int which, int64_t inputs, int64_t outputs) const;
  MoeInputs::Matrices read(const MatrixFiles& files) const;

  std::filesystem::path folder_;
  const MoeFlags& flags_;
  int pe_;
  int pes_;
  RawFile x_;
  RawFile ids_;
  RawFile weights_;
  MatrixFiles gate_up_;
  MatrixFiles down_;
};

}  // namespace symfuse::cli
