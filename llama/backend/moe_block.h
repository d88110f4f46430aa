#pragma once

// Finds a MoE block in a graph. llama.cpp writes it as
//
//     gate, up = MUL_MAT_ID(weights, x, ids), each perhaps with an ADD_ID of its bias, or two VIEWs of one product
//     middle   = GLU(gate, up), or SQR(RELU(up))
//     results  = MUL_MAT_ID(down, middle, ids), perhaps with a bias and a MUL by each expert's scale, and then a
//                MUL by the routing weights
//     out      = ADD(... ADD(VIEW(results, slot 0), VIEW(results, slot 1)) ...), or CONT of the only slot

#include <ggml.h>

#include "job/weights.h"

namespace symfuse::llama {

struct MoeBlock {
  Fuse layer{};
  Biases biases;
  const ggml_tensor* x = nullptr;        ///< ggml's [hidden, 1, tokens].
  const ggml_tensor* ids = nullptr;      ///< [slots or more, tokens].
  const ggml_tensor* weights = nullptr;  ///< [1, as many, tokens]. Null if they are all 1.
  const ggml_tensor* scales = nullptr;   ///< [experts], or null.
  const ggml_tensor* out = nullptr;
  int64_t slots = 0;  ///< That the sum takes. A warm-up routes to more.
  int end = 0;        ///< The node after `out`.
};

/// Whether a node may be part of a block, as far as its sources tell.
bool follows_experts(const ggml_tensor& node);

/// The block whose first product is the node `first`. It is all of the nodes up to its end, and nothing else in the
/// model's graph needs any of them but the last.
std::optional<MoeBlock> find_block(const ggml_cgraph& graph, int first);

}  // namespace symfuse::llama
