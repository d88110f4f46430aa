#include "symfuse/info.h"

#include "base/errors.h"
#include "base/openmp.h"
#include "base/resources.h"
#include "base/settings.h"
#include "base/topology.h"
#include "kernels/cpu/isa.h"
#include "runtime/group.h"
#include "runtime/sockets/this_host.h"

namespace symfuse {

std::string_view version() { return SYMFUSE_VERSION; }

MachineInfo machine_info(int pes) {
  detail::require(pes >= 1 && pes <= kMaxPes, "a job has 1 to {} PEs, not {}", kMaxPes, pes);
  const detail::Tuning tuning = detail::read_tuning({});
  const detail::Topology topology(detail::usable_cpus());
  MachineInfo info;
  topology.describe(info);
  info.cpu_quota = detail::cpu_quota();
  info.available_bytes = detail::available_memory();
  info.isa = detail::select_kernels(tuning.isa).isa;
  info.rdma_ports = detail::list_rdma_ports();
  for (const detail::KernelTable* table : detail::runnable_kernels()) info.isas.emplace_back(table->isa);
  for (const detail::Share& each : topology.shares(pes, pes)) {
    CoreShare& share = info.shares.emplace_back(detail::Topology::describe(each));
    share.threads = tuning.threads.value_or(share.threads);
  }
  return info;
}

NetworkTraffic network_traffic(const Team& team) {
  detail::Network* const network = detail::Group::of(team).job().network();
  return network != nullptr ? network->traffic() : NetworkTraffic{};
}

}  // namespace symfuse
