#pragma once

// Finds the recurrent layers in a graph. llama.cpp writes them as
//
//     the gated delta rule                             Mamba's scan
//
//     FILL(a row of states, 0)                         the same                        if a sequence begins
//     picked = GET_ROWS(states, sources)               result = SSM_SCAN(states, ..., the start of sources)
//     result = GATED_DELTA_NET(..., start of picked)   picked = GET_ROWS(states, all sources but the first)
//     CPY(the end of picked, rows of states)           the same                        if other sequences have to move
//     CPY(the end of result, rows of states)           the same
//
// which copies each state two or three times. Our steps update it where it lies.

#include <vector>

#include "backend/resident.h"

namespace symfuse::llama {

/// A layer whose states the graph uses in that way alone. Its steps lack their holder.
struct RecurrentLayer {
  Resident* states;
  const ggml_tensor* sources;
  const ggml_tensor* first_reader;  ///< The node in whose place the states are picked.
  const ggml_tensor* result;
  std::span<ggml_tensor* const> inputs;
  std::vector<const ggml_tensor*> nodes;  ///< All that the steps replace. Some may be null.
  PickStates pick;
  Recur recur;
};

std::vector<RecurrentLayer> find_recurrent_layers(const ggml_cgraph& graph);

}  // namespace symfuse::llama
