#pragma once

// The arithmetic of sharing out cores. It knows nothing of hwloc.

#include <span>
#include <vector>

#include "base/arithmetic.h"

namespace symfuse::detail {

/// One of a row of things to share out: a core, or a NUMA node with its cores.
struct Piece {
  int cores = 1;
  int closeness = 0;  ///< To the piece before it: how many levels of the topology the two have in common.
};

/// Cuts `pieces` into `parts` runs, none empty, whose numbers of cores are as equal as possible. Of the ways to do
/// that, it takes the one that cuts where neighbours are least close.
std::vector<Range> cut_evenly(std::span<const Piece> pieces, int parts);

/// How many of `parts` each piece holds, at least one, so that the smallest part has as many cores as possible.
std::vector<int> apportion(std::span<const Piece> pieces, int parts);

}  // namespace symfuse::detail
