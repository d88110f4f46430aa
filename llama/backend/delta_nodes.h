#pragma once

// Finds the layers of the gated delta rule in a graph. llama.cpp writes one as
//
//     FILL(a row of states, 0)                   if a sequence begins
//     picked = GET_ROWS(states, sources)
//     CPY(the end of picked, rows of states)     if sequences outside the batch have to move
//     result = GATED_DELTA_NET(q, k, v, log decay, beta, the start of picked)
//     CPY(the end of result, rows of states)
//
// which copies each state three times. Our steps update it where it lies.

#include <vector>

#include "backend/resident.h"

namespace symfuse::llama {

/// A layer whose states the graph uses in that way alone. Its steps lack their holder.
struct DeltaLayer {
  Resident* states;
  const ggml_tensor* picked;
  const ggml_tensor* result;
  std::vector<const ggml_tensor*> replaced;  ///< The other nodes.
  PickStates pick;
  GatedDelta rule;
};

std::vector<DeltaLayer> find_delta_layers(const ggml_cgraph& graph);

}  // namespace symfuse::llama
