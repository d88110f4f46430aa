#pragma once

#include <vector>

#include "base/arithmetic.h"

namespace symfuse::detail {

/// The sizes of the data caches. The defaults stand in for those that a machine does not show.
struct Caches {
  int64_t l1 = 32 * kKiB;  ///< Of one core.
  int64_t l2 = 512 * kKiB;
  int64_t l3 = 16 * kMiB;  ///< What falls to all of a PE's cores.
};

/// What lies near each of a PE's cores. They are numbered in the order of the topology, so neighbours share a cache.
struct Locality {
  std::vector<int> node_of_core;  ///< The system's number of its NUMA node. Empty if nothing is known.
  std::vector<int> core_of_cpu;   ///< By the system's number of a logical CPU, up to the PE's last. Others' are 0.
  Caches caches;
};

}  // namespace symfuse::detail
