#include "base/topology.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include <climits>
#include <hwloc.h>

#include "base/errors.h"
#include "base/resources.h"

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

Bitmap cpus_of_part(hwloc_topology_t topology, int index, int parts) {
  std::vector<hwloc_cpuset_t> sets(parts);
  hwloc_obj_t root = hwloc_get_root_obj(topology);
  hwloc_distrib(topology, &root, 1, sets.data(), parts, core_depth(topology), 0);
  Bitmap cpus = own(hwloc_bitmap_dup(sets[index]));
  std::for_each(sets.begin(), sets.end(), hwloc_bitmap_free);
  if (std::cmp_greater(parts, hwloc_get_nbobjs_by_depth(topology, core_depth(topology)))) {
    const Bitmap nodes = own(hwloc_bitmap_alloc());
    hwloc_cpuset_to_nodeset(topology, cpus.get(), nodes.get());
    hwloc_cpuset_from_nodeset(topology, cpus.get(), nodes.get());
  }
  return cpus;
}

/// Notes the next core of a share.
void add_core(Locality& locality, hwloc_obj_t core) {
  const auto index = static_cast<int>(locality.node_of_core.size());
  locality.node_of_core.push_back(std::max(0, hwloc_bitmap_first(core->nodeset)));
  for (int cpu = hwloc_bitmap_first(core->cpuset); cpu >= 0; cpu = hwloc_bitmap_next(core->cpuset, cpu)) {
    locality.core_of_cpu.resize(std::max<std::size_t>(locality.core_of_cpu.size(), cpu + 1));
    locality.core_of_cpu[cpu] = index;
  }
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

}  // namespace

CpuSet CpuSet::of_thread(pid_t thread) {
  CpuSet cpus;
  ::sched_getaffinity(thread, sizeof cpus.sets_, cpus.sets_);  // A thread that has ended leaves the set empty.
  return cpus;
}

bool CpuSet::intersects(const CpuSet& other) const {
  CpuSet both;
  CPU_AND_S(sizeof sets_, both.sets_, sets_, other.sets_);
  return both != CpuSet{};
}

void CpuSet::bind(pid_t thread) const { ::sched_setaffinity(thread, sizeof sets_, sets_); }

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

Share Topology::share(int index, int parts, int pes) const {
  hwloc_topology_t topology = topology_.get();
  const Bitmap cpus = cpus_of_part(topology, index, parts);
  const int depth = core_depth(topology);
  Share share{to_cpu_set(cpus.get()), {}, 1};
  for (hwloc_obj_t core = nullptr;
       (core = hwloc_get_next_obj_inside_cpuset_by_depth(topology, cpus.get(), depth, core)) != nullptr;) {
    share.cores.push_back(to_cpu_set(core->cpuset));
    add_core(share.locality, core);
  }
  share.locality.caches = caches_of(topology, cpus.get(), std::ssize(share.cores));
  if (std::cmp_less_equal(parts, hwloc_get_nbobjs_by_depth(topology, depth))) {
    const double quota = cpu_quota().value_or(INT_MAX) / pes;
    share.threads = std::max(1, static_cast<int>(std::min(quota, static_cast<double>(share.cores.size()))));
  }
  return share;
}

CoreShare Topology::describe(const Share& share) const {
  const Bitmap cpus = to_bitmap(share.cpus);
  const Bitmap nodes = own(hwloc_bitmap_alloc());
  hwloc_cpuset_to_nodeset(topology_.get(), cpus.get(), nodes.get());
  return {to_list(cpus.get()), to_list(nodes.get()), share.threads};
}

void Topology::describe(MachineInfo& info) const {
  hwloc_topology_t topology = topology_.get();
  hwloc_obj_t package = hwloc_get_obj_by_type(topology, HWLOC_OBJ_PACKAGE, 0);
  const char* model = package != nullptr ? hwloc_obj_get_info_by_name(package, "CPUModel") : nullptr;
  info.cpu_model = model != nullptr ? model : "unknown";
  info.numa_nodes = hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE);
  info.l3_caches = hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_L3CACHE);
  info.cores = static_cast<int>(hwloc_get_nbobjs_by_depth(topology, core_depth(topology)));
  info.hardware_threads = hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PU);
}

ScopedBinding::ScopedBinding(const CpuSet& cpus)
    : thread_(static_cast<pid_t>(::syscall(SYS_gettid))), before_(CpuSet::of_thread()) {
  cpus.bind();
  bound_ = CpuSet::of_thread();
}

ScopedBinding::~ScopedBinding() {
  // The thread may have ended, and its id been reused.
  const bool still_ours = ::syscall(SYS_tgkill, ::getpid(), thread_, 0) == 0;
  if (still_ours && CpuSet::of_thread(thread_) == bound_) before_.bind(thread_);
}

}  // namespace symfuse::detail
