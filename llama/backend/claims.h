#pragma once

#include "backend/buffer.h"

namespace symfuse::llama {

class Sharer;

/// Whether a face of symfuse takes a node. llama.cpp's loader asks this to place a weight, and ggml's scheduler to
/// split a graph. `sharer` is that of the scheduler's context, or null.
bool claims(Face face, const ggml_tensor& node, const Sharer* sharer);

}  // namespace symfuse::llama
