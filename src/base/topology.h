#pragma once

#include <memory>
#include <vector>

#include "base/affinity.h"
#include "base/locality.h"
#include "symfuse/info.h"

struct hwloc_topology;

namespace symfuse::detail {

/// The cores that one PE runs on.
struct Share {
  CpuSet cpus;
  std::vector<CpuSet> cores;  ///< In the order of the topology, so neighbours share a cache.
  int threads = 1;            ///< One for each core, as far as the CPU quota goes.
  Locality locality{};
};

/// The NUMA nodes, caches and cores inside a set of CPUs.
class Topology {
 public:
  explicit Topology(const CpuSet& allowed);

  /// The shares of `parts` PEs, of `pes` that have the CPU quota in common. Up to one PE for each NUMA node, a share is
  /// whole nodes. Beyond that it lies within one node, whose cores are divided evenly, along caches where that is as
  /// even. With more PEs than cores, a share is a whole node and the scheduler takes turns on it.
  std::vector<Share> shares(int parts, int pes) const;

  static CoreShare describe(const Share& share);

  /// Fills in the model and the counts.
  void describe(MachineInfo& info) const;

 private:
  std::shared_ptr<hwloc_topology> topology_;
};

}  // namespace symfuse::detail
