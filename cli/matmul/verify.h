#pragma once

#include <optional>

#include "matmul/inputs.h"
#include "workload.h"

namespace symfuse::cli {

/// Collective. Compares `out`, this PE's result, with its part of `golden` if every PE has that, and otherwise with
/// plain fp64 loops: on all rows if that is quick, else on a sample.
Report::Check verify_matmul(const Pe& self, const MatmulFlags& flags, const MatmulShape& shape,
                            const MatmulInputs& inputs, const Array& out, const std::optional<Array>& golden);

}  // namespace symfuse::cli
