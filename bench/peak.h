#pragma once

#include "harness.h"

namespace bench {

/// Multiply-adds of `type` on registers alone, with the instructions of the team's kernels, on all threads of each PE.
/// The work is in GFLOP. Nothing, for an instruction set that has no such loop here.
Peers peak_rate(const symfuse::Team& world, symfuse::DType type);

}  // namespace bench
