#pragma once

#include <symfuse/team.h>

namespace symfuse::llama {

/// Starts the job that `symfuse llama` has described, and this host's workers, with this process as PE 0.
Team start_job();

}  // namespace symfuse::llama
