#pragma once

#include <filesystem>
#include <optional>

#include "options.h"
#include "raw_files.h"

namespace symfuse::cli {

/// The names and shapes of the top-k files under --data.
struct TopkFiles {
  static constexpr const char* kValuesOutput = "output_z.bin";
  static constexpr const char* kIndicesOutput = "index_z.bin";

  TopkFiles(const std::filesystem::path& folder, const TopkFlags& flags, int64_t stride)
      : scores{folder / "input/x1_gm.bin", flags.type, {flags.rows, stride}},
        labels{folder / "input/x1_idx.bin", DType::kUInt32, {flags.cols}},
        golden_values{folder / "output/golden_d.bin", flags.type, {flags.rows, flags.k}},
        golden_indices{folder / "output/golden_i.bin", DType::kUInt32, {flags.rows, flags.k}} {
    // The labels may be padded like a row.
    std::error_code ignored;
    if (std::filesystem::file_size(labels.path, ignored) == 4 * static_cast<std::uintmax_t>(stride))
      labels.shape = {stride};
  }

  /// --out, or else DIR/output if there are input files.
  static std::optional<std::filesystem::path> output_folder(const JobFlags& flags) {
    return flags.out || !flags.data ? flags.out : *flags.data / "output";
  }

  RawFile scores;
  RawFile labels;
  RawFile golden_values;
  RawFile golden_indices;
};

}  // namespace symfuse::cli
