#pragma once

#include <symfuse/moe.h>

#include "array.h"
#include "options.h"

namespace symfuse::cli {

/// One PE's part of the MoE workload. Its experts are whole, whatever the layer's placement.
struct MoeInputs {
  struct Matrices {
    Array data;      ///< [experts, inputs, outputs], or [experts, outputs, inputs] if `transposed`.
    Array scales{};  ///< For int8, fp32 [experts, outputs].
    bool transposed = true;
    // The rest is for a format, as in `Weight`.
    std::string format{};
    int64_t group_size = 0;
    int64_t group_outputs = 0;
    Array global_scale{};
    int64_t inputs = 0;

    Weight weight() const;
    /// One matrix of the stack.
    Weight weight(int64_t expert) const;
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
