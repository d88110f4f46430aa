#include "base/topology.h"

#include <algorithm>
#include <span>

#include <climits>
#include <hwloc.h>

#include "base/errors.h"
#include "base/partition.h"
#include "base/resources.h"
#include "symfuse/init.h"

namespace symfuse::detail {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap own(hwloc_bitmap_t bitmap) { return {bitmap, hwloc_bitmap_free}; }

Bitmap to_bitmap(const CpuSet& cpus) {
  Bitmap bitmap = own(hwloc_bitmap_alloc());
  for (int cpu = 0; cpu < CpuSet::kMaxCpus; ++cpu) {
    if (cpus.contains(cpu)) hwloc_bitmap_set(bitmap.get(), cpu);
  }
  return bitmap;
}

CpuSet to_cpu_set(hwloc_const_bitmap_t bitmap) {
  CpuSet cpus;
  for (int cpu = hwloc_bitmap_first(bitmap); cpu >= 0; cpu = hwloc_bitmap_next(bitmap, cpu)) cpus.add(cpu);
  return cpus;
}

std::string to_list(hwloc_const_bitmap_t bitmap) {
  std::string list(hwloc_bitmap_list_snprintf(nullptr, 0, bitmap), '\0');
  hwloc_bitmap_list_snprintf(list.data(), list.size() + 1, bitmap);
  return list;
}

/// Cores, or logical CPUs on a machine that does not show its cores.
int core_depth(hwloc_topology_t topology) { return hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE); }

/// The nearest object above `core` that has memory. High-bandwidth and CXL memory are further NUMA nodes, on the same
/// object or higher in the tree. The cores whose own node a control group forbids all end up at the root.
hwloc_obj_t home_of(hwloc_obj_t core) {
  hwloc_obj_t home = core;
  while (home->memory_arity == 0 && home->parent != nullptr) home = home->parent;
  return home;
}

/// The system's number of the NUMA node that `core` takes its memory from. Linux numbers those with CPUs first.
int home_node(hwloc_obj_t core) {
  hwloc_obj_t home = home_of(core);
  if (home->memory_arity == 0) return hwloc_bitmap_first(home->nodeset);
  const Bitmap nodes = own(hwloc_bitmap_alloc());
  for (hwloc_obj_t memory = home->memory_first_child; memory != nullptr; memory = memory->next_sibling)
    hwloc_bitmap_or(nodes.get(), nodes.get(), memory->nodeset);
  return hwloc_bitmap_first(nodes.get());
}

using Cores = std::vector<hwloc_obj_t>;

/// The cores of each NUMA node that has any, in the order of the topology.
std::vector<Cores> cores_by_node(hwloc_topology_t topology) {
  std::vector<Cores> nodes;
  for (hwloc_obj_t core = nullptr;
       (core = hwloc_get_next_obj_by_depth(topology, core_depth(topology), core)) != nullptr;) {
    const auto known = std::ranges::find(nodes, home_of(core), [](const Cores& node) { return home_of(node.front()); });
    (known != nodes.end() ? *known : nodes.emplace_back()).push_back(core);
  }
  return nodes;
}

/// The row of pieces that `groups` make.
std::vector<Piece> to_pieces(hwloc_topology_t topology, std::span<const Cores> groups) {
  std::vector<Piece> pieces;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const int closeness =
        i > 0 ? hwloc_get_common_ancestor_obj(topology, groups[i - 1].back(), groups[i].front())->depth : 0;
    pieces.push_back({static_cast<int>(groups[i].size()), closeness});
  }
  return pieces;
}

/// Joins neighbours among `groups` until `parts` are left.
std::vector<Cores> join_evenly(hwloc_topology_t topology, std::span<const Cores> groups, int parts) {
  std::vector<Cores> joined;
  for (const Range run : cut_evenly(to_pieces(topology, groups), parts)) {
    Cores& cores = joined.emplace_back();
    for (const Cores& group : groups.subspan(run.first, run.count))
      cores.insert(cores.end(), group.begin(), group.end());
  }
  return joined;
}

/// The cores of each of `parts` PEs.
std::vector<Cores> divide(hwloc_topology_t topology, int parts, bool is_crowded) {
  const std::vector<Cores> nodes = cores_by_node(topology);
  if (parts <= std::ssize(nodes)) return join_evenly(topology, nodes, parts);
  const std::vector<int> counts = apportion(to_pieces(topology, nodes), parts);
  std::vector<Cores> all;
  for (std::size_t node = 0; node < nodes.size(); ++node) {
    std::vector<Cores> singles;
    for (hwloc_obj_t core : nodes[node]) singles.push_back({core});
    const std::vector<Cores> own =
        is_crowded ? std::vector(counts[node], nodes[node]) : join_evenly(topology, singles, counts[node]);
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

void add_core(Share& share, hwloc_obj_t core) {
  Locality& locality = share.locality;
  for (int cpu = hwloc_bitmap_first(core->cpuset); cpu >= 0; cpu = hwloc_bitmap_next(core->cpuset, cpu)) {
    locality.core_of_cpu.resize(std::max<std::size_t>(locality.core_of_cpu.size(), cpu + 1));
    locality.core_of_cpu[cpu] = static_cast<int>(share.cores.size());
  }
  locality.node_of_core.push_back(home_node(core));
  share.cpus.add(share.cores.emplace_back(to_cpu_set(core->cpuset)));
}

/// A cache that several cores have in common is shared out evenly among them.
Caches caches_of(hwloc_topology_t topology, hwloc_const_cpuset_t cpus, int64_t cores) {
  const auto for_each_core = [&](hwloc_obj_type_t type, int64_t otherwise) {
    hwloc_obj_t cache = hwloc_get_next_obj_covering_cpuset_by_type(topology, cpus, type, nullptr);
    if (cache == nullptr || cache->attr->cache.size == 0) return otherwise;
    const unsigned users = hwloc_get_nbobjs_inside_cpuset_by_depth(topology, cache->cpuset, core_depth(topology));
    return static_cast<int64_t>(cache->attr->cache.size / std::max(users, 1U));
  };
  const Caches usual;
  return {for_each_core(HWLOC_OBJ_L1CACHE, usual.l1), for_each_core(HWLOC_OBJ_L2CACHE, usual.l2),
          for_each_core(HWLOC_OBJ_L3CACHE, 2 * kMiB) * cores};
}

int cores_in_quota() { return static_cast<int>(std::clamp<double>(cpu_quota().value_or(INT_MAX), 1, INT_MAX)); }

}  // namespace

Topology::Topology(const CpuSet& allowed) {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) fail_system("start hwloc");
  topology_.reset(topology, hwloc_topology_destroy);
  // Its x86 back end would move this thread over every CPU of the machine, the forbidden ones too.
  hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  if (hwloc_topology_load(topology) != 0) fail_system("read the machine's topology");
  // A topology from HWLOC_SYNTHETIC or HWLOC_XMLFILE describes another machine, to which our mask does not apply.
  if (hwloc_topology_is_thissystem(topology) != 0) {
    hwloc_topology_restrict(topology, to_bitmap(allowed).get(), HWLOC_RESTRICT_FLAG_REMOVE_CPULESS);
  }
}

std::vector<Share> Topology::shares(int parts, int pes) const {
  hwloc_topology_t topology = topology_.get();
  const bool is_crowded = std::cmp_greater(parts, hwloc_get_nbobjs_by_depth(topology, core_depth(topology)));
  const int most_threads = is_crowded ? 1 : std::max(1, cores_in_quota() / pes);
  std::vector<Share> shares;
  for (const Cores& cores : divide(topology, parts, is_crowded)) {
    Share& share = shares.emplace_back();
    for (hwloc_obj_t core : cores) add_core(share, core);
    share.locality.caches = caches_of(topology, to_bitmap(share.cpus).get(), std::ssize(cores));
    share.threads = std::min({most_threads, static_cast<int>(cores.size()), kMaxThreads});
  }
  return shares;
}

CoreShare Topology::describe(const Share& share) {
  const Bitmap nodes = own(hwloc_bitmap_alloc());
  for (const int node : share.locality.node_of_core) hwloc_bitmap_set(nodes.get(), node);
  return {to_list(to_bitmap(share.cpus).get()), to_list(nodes.get()), share.threads};
}

void Topology::describe(MachineInfo& info) const {
  hwloc_topology_t topology = topology_.get();
  hwloc_obj_t package = hwloc_get_obj_by_type(topology, HWLOC_OBJ_PACKAGE, 0);
  const char* model = package != nullptr ? hwloc_obj_get_info_by_name(package, "CPUModel") : nullptr;
  info.cpu_model = model != nullptr ? model : "unknown";
  info.numa_nodes = static_cast<int>(cores_by_node(topology).size());
  info.recommended_pes = std::min({info.numa_nodes, cores_in_quota(), kMaxPes});
  info.l3_caches = hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_L3CACHE);
  info.cores = static_cast<int>(hwloc_get_nbobjs_by_depth(topology, core_depth(topology)));
  info.hardware_threads = hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PU);
}

}  // namespace symfuse::detail
