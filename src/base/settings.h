#pragma once

#include <optional>
#include <string>

#include "base/arithmetic.h"
#include "base/deadline.h"
#include "base/launchers.h"
#include "symfuse/init.h"

namespace symfuse::detail {

inline constexpr const char* kHowToMakeAToken = "make one with `openssl rand -hex 32`, and set it on every host";
inline constexpr const char* kHowToChooseTheNetwork =
    "SYMFUSE_INTERFACE names the network, and SYMFUSE_PORTS the ports";

/// Who this PE is, and how it finds the others.
struct Identity {
  std::string launcher;  ///< As in `Launch`.
  int pe = 0;
  int pes = 1;
  std::string rendezvous;
  std::string token;
  std::optional<Run> run;  ///< If that is what started the PEs of this job.
  bool has_pmix = false;
  Seconds timeout{};
  Interrupted interrupted;

  Deadline deadline() const { return Deadline::from_setting(timeout, &interrupted); }
};

/// How this PE runs. These are read apart from `Identity`, so that a mistake in them can be reported to the peers.
struct Tuning {
  std::optional<int> threads;
  bool bind = true;
  std::optional<int> core_share;
  std::string isa;
  std::string transport;
  std::string interface;  ///< Empty if it is to be found.
  Range ports;            ///< On which it may listen. The port 0 stands for any.
  bool direct_reads = true;
  std::string trace;
  int64_t workspace_bytes = 0;
  Interrupted interrupted_computing;
};

/// Each takes a value from `options`, else from the environment, else the default, and checks it.
Identity read_identity(const InitOptions& options);
Tuning read_tuning(const InitOptions& options);

void check_timeout(Seconds timeout);
void check_workspace(int64_t bytes);

}  // namespace symfuse::detail
