#pragma once

#include <optional>
#include <string>

#include <symfuse/team.h>

#include "job/node_kernels.h"
#include "job/program_settings.h"

namespace symfuse::llama {

/// The job that `symfuse llama` has described in the environment, and the user's settings for it.
struct JobPlan {
  int pes;
  int local_pes;
  int cores;  ///< Of all PEs on this host.
  std::string symfuse_program;
  std::string rendezvous;
  std::string token;
  std::optional<double> gpu_share;
  DeviceSettings devices;
};

/// The first call reads it. That must be as the back end loads, since the environment is then made the user's again.
const JobPlan& job_plan();

/// Starts that job and this host's workers, with this process as PE 0. The workers load `files`.
Team start_job(const KernelFiles& files);

/// Workers, and the children of a routing server, inherit their CPUs from the thread that starts them. If this host has
/// several PEs, this frees the calling thread from the one core to which OpenMP may have bound it.
void prepare_to_start_jobs();

}  // namespace symfuse::llama
