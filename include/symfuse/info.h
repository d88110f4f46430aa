#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "symfuse/export.h"

namespace symfuse {

class Team;

/// The release, as "major.minor.patch".
SYMFUSE_API std::string_view version();

/// An environment variable that the library reads.
struct Setting {
  std::string name;
  std::string fallback;  ///< What applies when it is not set, in words.
  std::string description;
  std::optional<std::string> value;  ///< As set now. A secret shows as "(set)".
};

SYMFUSE_API std::vector<Setting> settings();

/// The cores that one PE runs on.
struct CoreShare {
  std::string cpus;  ///< A list such as "0-7,16-23".
  std::string numa_nodes;
  int threads = 1;
};

/// The part of this machine that the calling thread may use, or could before OpenMP bound it.
struct MachineInfo {
  std::string cpu_model;
  int numa_nodes = 0;  ///< Those with CPUs.
  int l3_caches = 0;
  int cores = 0;
  int hardware_threads = 0;
  std::optional<double> cpu_quota;  ///< In cores, if a control group sets one.
  std::int64_t available_bytes = 0;
  std::string isa;                ///< The instruction set of a job on this machine alone. `Team::isa` has a job's.
  std::vector<std::string> isas;  ///< All that run here.
  std::vector<CoreShare> shares;  ///< Where each PE of a job of `pes` would run.
  int recommended_pes = 1;        ///< One for each NUMA node, but no more than the CPU quota has cores.
  std::vector<std::string> rdma_ports;  ///< Such as "mlx5_0:1". Only the transport "ucx" uses them.
};

SYMFUSE_API MachineInfo machine_info(int pes = 1);

/// Who started this process as one of several.
struct Launch {
  std::string launcher;  ///< "symfuse", "torchrun", "mpirun" or "srun". Later releases may know more.
  int pe = 0;
  int pes = 1;
};

/// The job that `init()` would join, from the environment. Without a launcher there is none.
SYMFUSE_API std::optional<Launch> current_launch();

/// What a PE has sent over the network since its job began, on all teams.
struct NetworkTraffic {
  std::int64_t messages = 0;
  std::int64_t bytes = 0;  ///< Of data: without the messages' headers.
};

SYMFUSE_API NetworkTraffic network_traffic(const Team& team);

}  // namespace symfuse
