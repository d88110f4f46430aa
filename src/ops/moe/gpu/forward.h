#pragma once

#include "ops/moe/backend.h"
#include "ops/moe/gpu/experts.h"

namespace symfuse::detail {

/// Inside `open`. Waits for the ids, and returns a copy on the host that is valid until the team's next call. cuBLASLt
/// needs each expert's row count there anyway, so the ids are checked and the routes planned just as for CPUs.
ConstTensorView fetch_ids(Collective& call, Signature& signature, const ConstTensorView& ids, Stream stream);

/// The forward pass on GPUs. The batch's ids are those on the host.
void run_forward(Collective& call, const ExpertMap& map, const GpuExperts& experts, const Batch& batch,
                 const MoeOptions& options, MoeStats& stats);

}  // namespace symfuse::detail
