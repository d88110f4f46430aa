#include "base/launchers.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <sstream>

#include "base/ancestors.h"
#include "base/environment.h"
#include "base/file_descriptor.h"

namespace symfuse::detail {
namespace {

struct Known {
  Launcher launcher;
  /// What starts its processes on a host and hands them a whole environment, with the outer launchers' variables in it.
  std::array<std::string_view, 2> daemons;
};

/// In the order in which they usually nest, from the inside out.
constexpr std::array<Known, 5> kKnown = {{
    {kOwnLauncher, {}},
    {{"torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"}, {}},
    {{"mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}, {"orted", "prted"}},
    {{"mpirun", "PMI_SIZE", "PMI_RANK", "PMI_SIZE"}, {"hydra_pmi_proxy"}},
    {{"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}, {"slurmstepd"}},
}};

Ancestor process_of(const Launcher& launcher) { return origin_of({launcher.sign, launcher.pe, launcher.pes}); }

/// Less is further in.
std::pair<int, bool> depth_of(const Known& known) {
  const Ancestor origin = process_of(known.launcher);
  const bool by_own_daemon = !origin.program.empty() && std::ranges::count(known.daemons, origin.program) > 0;
  return {origin.generations, !by_own_daemon};
}

bool is_taken(const std::string& name) {
  sockaddr_un address{AF_UNIX, {}};
  const std::size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const FileDescriptor socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return socket && ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address),
                             offsetof(sockaddr_un, sun_path) + 1 + length) == 0;
}

}  // namespace

std::optional<Launcher> find_launcher() {
  if (lookup(kOwnLauncher.sign) && !Run::current()) return kOwnLauncher;  // The user has set them.
  const Known* found = nullptr;
  for (const Known& known : kKnown) {
    if (!lookup(known.launcher.sign)) continue;
    // With one process, srun is how people get a shell on a cluster, and an inner launcher only places that process.
    const bool started_one = lookup(known.launcher.pes) == "1";
    if (started_one && (found != nullptr || &known == &kKnown.back())) continue;
    if (found == nullptr || depth_of(known) < depth_of(*found)) found = &known;
  }
  return found != nullptr ? std::optional(found->launcher) : std::nullopt;
}

bool offers_pmix(const Launcher& launcher) {
  if (!lookup("PMIX_RANK")) return false;
  const Ancestor origin = process_of(launcher);
  // These daemons hand on an outer launcher's variables with their own. MPICH's has no PMIx, and Slurm's signs its
  // jobs.
  if (origin.program == "hydra_pmi_proxy") return false;
  if (origin.program == "slurmstepd" && !lookup("PMIX_NAMESPACE").value_or("").starts_with("slurm")) return false;
  return origin_of({"PMIX_RANK", "PMIX_NAMESPACE"}).generations <= origin.generations;
}

/// mpirun's variable reads "job;tcp://a,b:port", with the addresses that its oob_tcp_if_include allows.
std::vector<std::string> launcher_hosts() {
  constexpr std::string_view kScheme = "tcp://";
  const std::string uri = lookup("OMPI_MCA_orte_hnp_uri").value_or("");
  const std::size_t scheme = uri.find(kScheme);
  const std::string list = scheme != std::string::npos ? uri.substr(scheme + kScheme.size())
                                                       : lookup("SLURM_LAUNCH_NODE_IPADDR").value_or("");
  std::istringstream words(scheme != std::string::npos ? list.substr(0, list.find(':')) : list);
  std::vector<std::string> hosts;
  for (std::string host; std::getline(words, host, ',');) hosts.push_back(host);
  return hosts;
}

std::optional<Run> Run::current() {
  const std::string text = lookup("SYMFUSE_RUN").value_or("");
  const std::size_t at = text.find('@');
  if (at == std::string::npos) return std::nullopt;
  return Run{text.substr(0, at), text.substr(at + 1)};
}

std::optional<int> Run::first_to_end(int pes) const {
  if (!is_taken(name)) return std::nullopt;
  for (int pe = 0; pe < pes; ++pe) {
    if (is_taken(fmt::format("{}/{}", name, pe))) return pe;
  }
  return std::nullopt;
}

}  // namespace symfuse::detail
