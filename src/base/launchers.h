#pragma once

#include <optional>
#include <string>
#include <vector>

namespace symfuse::detail {

/// A program that starts PEs, and the variables by which it numbers them.
struct Launcher {
  const char* name;  ///< As in `Launch`.
  const char* sign;  ///< Only this launcher sets it.
  const char* pe;
  const char* pes;
};

inline constexpr Launcher kOwnLauncher{"symfuse", "SYMFUSE_PES", "SYMFUSE_PE", "SYMFUSE_PES"};

/// The launcher that started this process. Where one ran under another, the process has the variables of both, and
/// this is the inner one.
std::optional<Launcher> find_launcher();

/// Whether this process has a PMIx server, and from `launcher`, not from one further out.
bool offers_pmix(const Launcher& launcher);

/// The addresses of the host on which Open MPI's or Slurm's launcher runs, if it has left them in the environment.
std::vector<std::string> launcher_hosts();

/// One command of the program that starts PEs, which it describes to them as SYMFUSE_RUN=name@rendezvous.
struct Run {
  static std::optional<Run> current();

  /// The first of its PEs to end. The command announces it by taking two names of abstract Unix sockets, `name/pe` and
  /// then `name`: these vanish with it, and a PE that cannot see them merely learns nothing.
  std::optional<int> first_to_end(int pes) const;

  std::string name;
  std::string rendezvous;
};

}  // namespace symfuse::detail
