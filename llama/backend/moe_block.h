#pragma once

// Finds a MoE block in a graph. llama.cpp writes it as
//
//     gate, up = product(weights, x), or two VIEWs of one product
//     middle   = GLU(gate, up), or SQR(RELU(up))
//     results  = product(down, middle), perhaps with a MUL by the routing weights
//     out      = ADD(... ADD(VIEW(results, slot 0), VIEW(results, slot 1)) ...), or CONT of the only slot
//
// A product is a MUL_MAT_ID, perhaps with a MUL by each expert's factor and an ADD_ID of its bias. To keep within fp16,
// some models divide its rows by a number, and multiply the results by the same. Our kernels need neither step.

#include <ggml.h>

#include "job/leader.h"

namespace symfuse::llama {

struct MoeBlock {
  Fuse layer{};
  Biases biases;
  Factors factors;
  std::vector<const ggml_tensor*> stacks;
  const ggml_tensor* x = nullptr;        ///< ggml's [hidden, 1, tokens].
  const ggml_tensor* ids = nullptr;      ///< [slots or more, tokens].
  const ggml_tensor* weights = nullptr;  ///< [1, as many, tokens]. Null if they are all 1.
  const ggml_tensor* results = nullptr;  ///< [hidden, as many, tokens], with the weights applied.
  const ggml_tensor* out = nullptr;
  int64_t slots = 0;  ///< That the sum takes. A warm-up routes to more.
  int end = 0;        ///< The node after `out`.
};

/// Some models have a factor for each expert's results. Returns those if `node` picks that of each slot.
const ggml_tensor* picked_scales(const ggml_tensor& node);

/// Whether a node may be part of a block, as far as its sources tell.
bool follows_experts(const ggml_tensor& node);

/// The block whose first product is the node `first`. It is all of the nodes up to its end, and nothing else in the
/// model's graph needs any of them but the last.
std::optional<MoeBlock> find_block(const ggml_cgraph& graph, int first);

}  // namespace symfuse::llama
