#pragma once

#include <string>
#include <vector>

namespace symfuse::cli {

/// Rewrites the other names of subcommands and flags, which existing scripts use, into the ones that --help shows.
void respell(std::vector<std::string>& words);

}  // namespace symfuse::cli
