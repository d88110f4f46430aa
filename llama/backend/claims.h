#pragma once

#include "backend/buffer.h"

namespace symfuse::llama {

/// Whether a face of symfuse takes a node. llama.cpp's loader asks this to place a weight, and ggml's scheduler to
/// split a graph.
bool claims(Face face, const ggml_tensor& node);

}  // namespace symfuse::llama
