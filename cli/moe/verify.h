#pragma once

#include <optional>

#include "moe/inputs.h"
#include "workload.h"

namespace symfuse::cli {

/// Collective. Compares `out` with `golden` if every PE has one. Otherwise it computes the layer again in plain fp64
/// loops that share nothing with the library's kernels: for all tokens if that is quick, else for a sample. Weights in
/// a format come from `dequantize`, one expert at a time.
Report::Check verify_moe(const Pe& self, const MoeFlags& flags, const MoeInputs& inputs, const Array& out,
                         const std::optional<Array>& golden);

}  // namespace symfuse::cli
