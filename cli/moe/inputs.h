#pragma once

#include <symfuse/moe.h>

#include "array.h"
#include "options.h"

namespace symfuse::cli {

/// One PE's part of the MoE workload.
struct MoeInputs {
  struct Matrices {
    Array data;    ///< [experts, inputs, outputs], or [experts, outputs, inputs] if `transposed`.
    Array scales;  ///< int8 only: fp32 [experts, outputs].
    bool transposed;

    Weight weight() const { return {transposed ? data.view() : data.view().transposed(), scales.view()}; }
  };

  Array x;
  Array expert_ids;
  Array expert_weights;
  Matrices gate_up;
  Matrices down;
};

/// Seeded values, scaled so that the layer's intermediate values and outputs are of the order of 1.
MoeInputs random_inputs(const MoeFlags& flags, int pe, int pes);

}  // namespace symfuse::cli
