#pragma once

#include <filesystem>
#include <vector>

#include "options.h"

namespace symfuse::cli {

/// Reads a table with the columns M, K and N, as spreadsheets and editors save it. Throws `UsageError` with the line
/// and the value for anything that it cannot be sure of.
std::vector<MatmulShape> read_shapes(const std::filesystem::path& path);

}  // namespace symfuse::cli
