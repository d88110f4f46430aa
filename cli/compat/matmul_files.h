#pragma once

#include <filesystem>
#include <vector>

#include "matmul/inputs.h"
#include "raw_files.h"

namespace symfuse::cli {

/// The names and layouts of one PE's matmul files.
class MatmulFiles {
 public:
  static constexpr const char* kOutput = "aclshmem_output.bin";

  MatmulFiles(const std::filesystem::path& folder, const MatmulFlags& flags, const MatmulShape& shape, int pe, int pes);

  /// Checks the size of every input, and of the golden file if it is there and wanted.
  void check(bool with_golden) const;

  MatmulInputs read() const;
  const RawFile& golden() const { return golden_; }

 private:
  std::vector<RawFile> inputs_;  ///< In the order of `MatmulInputs`.
  RawFile golden_;
};

}  // namespace symfuse::cli
