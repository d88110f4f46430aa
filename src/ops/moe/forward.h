#pragma once

#include "ops/moe/backend.h"
#include "ops/moe/experts.h"

namespace symfuse::detail {

/// `MoeBackend::forward` on CPUs.
void run_forward(Collective& call, const ExpertMap& map, const Experts& experts, const Batch& batch,
                 const MoeOptions& options, MoeStats& stats);

}  // namespace symfuse::detail
