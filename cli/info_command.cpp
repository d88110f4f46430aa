#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <symfuse/info.h>

#include "options.h"
#include "report.h"
#include "usage_error.h"

namespace symfuse::cli {
namespace {

bool a_pe_spans_numa_nodes(const MachineInfo& machine) {
  return std::ranges::any_of(
      machine.shares, [](const CoreShare& share) { return share.numa_nodes.find_first_of(",-") != std::string::npos; });
}

nlohmann::ordered_json to_json(const MachineInfo& machine) {
  nlohmann::ordered_json json = {{"version", version()},
                                 {"cpu", machine.cpu_model},
                                 {"numa_nodes", machine.numa_nodes},
                                 {"l3_caches", machine.l3_caches},
                                 {"cores", machine.cores},
                                 {"hardware_threads", machine.hardware_threads},
                                 {"cpu_quota", nullptr},
                                 {"available_bytes", machine.available_bytes},
                                 {"isa", machine.isa},
                                 {"isas", machine.isas},
                                 {"rdma_ports", machine.rdma_ports},
                                 {"recommended_pes", machine.recommended_pes},
                                 {"pe_spans_numa_nodes", a_pe_spans_numa_nodes(machine)}};
  if (machine.cpu_quota) json["cpu_quota"] = *machine.cpu_quota;
  for (const CoreShare& share : machine.shares) {
    json["pes"].push_back({{"cpus", share.cpus}, {"numa_nodes", share.numa_nodes}, {"threads", share.threads}});
  }
  for (const Setting& setting : settings()) {
    nlohmann::ordered_json& entry = json["settings"][setting.name];
    entry = {{"value", nullptr}, {"default", setting.fallback}, {"description", setting.description}};
    if (setting.value) entry["value"] = *setting.value;
  }
  return json;
}

void print(const MachineInfo& machine) {
  fmt::print("symfuse {}\n\n", version());
  fmt::print("cpu        {}\n", machine.cpu_model);
  fmt::print("topology   NUMA nodes: {}, L3 caches: {}, cores: {}, hardware threads: {}\n", machine.numa_nodes,
             machine.l3_caches, machine.cores, machine.hardware_threads);
  fmt::print("cpu quota  {}\n", machine.cpu_quota ? fmt::format("{:g} cores", *machine.cpu_quota) : "none");
  fmt::print("memory     {:.1f} GiB available\n", static_cast<double>(machine.available_bytes) / 0x1p30);
  fmt::print("isa        {} (runs here: {})\n", machine.isa, fmt::join(machine.isas, ", "));
  if (!machine.rdma_ports.empty()) {
    fmt::print("rdma       {} (used only with SYMFUSE_TRANSPORT=ucx, which is not encrypted)\n",
               fmt::join(machine.rdma_ports, ", "));
  }
  fmt::print("\n");
  for (std::size_t pe = 0; pe < machine.shares.size(); ++pe) {
    const CoreShare& share = machine.shares[pe];
    fmt::print("PE {:<7} CPUs {}, NUMA node {}, {}\n", pe, share.cpus, share.numa_nodes,
               counted(share.threads, "thread"));
  }
  if (std::ssize(machine.shares) < machine.recommended_pes) {
    fmt::print(
        "\nA PE spans several NUMA nodes, which is slow: run {} PEs, one for each {}, with a sliced placement.\n",
        machine.recommended_pes, machine.recommended_pes == machine.numa_nodes ? "node" : "core of the quota");
  }
  fmt::print("\nSettings, with defaults in brackets:\n");
  for (const Setting& setting : settings()) {
    fmt::print("{:<20} {:<16} {}\n", setting.name, setting.value.value_or(fmt::format("[{}]", setting.fallback)),
               setting.description);
  }
}

}  // namespace

int execute(const InfoFlags& flags) {
  const MachineInfo machine = machine_info(flags.pes);
  if (flags.json) {
    fmt::print("{}\n", to_json(machine).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  } else {
    print(machine);
  }
  return kSuccess;
}

}  // namespace symfuse::cli
