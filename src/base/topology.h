#pragma once

#include <sched.h>
#include <sys/types.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/locality.h"
#include "symfuse/info.h"

struct hwloc_topology;

namespace symfuse::detail {

/// A set of logical CPUs, as plain bytes that PEs can exchange.
class CpuSet {
 public:
  static constexpr int kMaxCpus = 4096;

  /// Where `thread` may run; 0 is the calling thread.
  static CpuSet of_thread(pid_t thread = 0);

  void add(int cpu) { CPU_SET_S(cpu, sizeof sets_, sets_); }
  bool contains(int cpu) const { return CPU_ISSET_S(cpu, sizeof sets_, sets_); }
  bool operator==(const CpuSet& other) const { return CPU_EQUAL_S(sizeof sets_, sets_, other.sets_); }
  bool intersects(const CpuSet& other) const;

  /// Confines `thread` to these CPUs. A refusal costs only speed, so it is not an error.
  void bind(pid_t thread = 0) const;

 private:
  cpu_set_t sets_[kMaxCpus / CPU_SETSIZE]{};
};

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

  /// Part `index` of `parts`, cut along NUMA nodes first and caches next. With more parts than cores, a part is a whole
  /// NUMA node and the scheduler takes turns on it. `pes` share the CPU quota.
  Share share(int index, int parts, int pes) const;

  CoreShare describe(const Share& share) const;

  /// Fills in the model and the counts.
  void describe(MachineInfo& info) const;

 private:
  std::shared_ptr<hwloc_topology> topology_;
};

/// Binds the calling thread while it lives, and then frees it again, unless someone has bound it elsewhere since.
class ScopedBinding {
 public:
  explicit ScopedBinding(const CpuSet& cpus);
  ScopedBinding(const ScopedBinding&) = delete;
  ScopedBinding& operator=(const ScopedBinding&) = delete;
  ~ScopedBinding();

 private:
  pid_t thread_;
  CpuSet before_;
  CpuSet bound_;
};

}  // namespace symfuse::detail
