#pragma once

// The buffer types in which llama.cpp puts weights, caches, states and the results of nodes. A buffer is PE 0's memory,
// but for two kinds of tensors: matrices that are packed as they arrive, and the rows of a KV cache that are sliced.

#include <ggml-backend-impl.h>

namespace symfuse::llama {

/// ggml sees symfuse as two devices, each with a buffer type.
enum class Face {
  kLayers,   ///< Takes whole layers, as a GPU would.
  kWeights,  ///< Takes the matrices of the layers that llama.cpp leaves on the CPU.
};

ggml_backend_buffer_type make_buffer_type(Face face, ggml_backend_dev_t device);

/// Whether a tensor, or what it is a view of, lies in a buffer of either type, or of the first.
bool is_in_our_buffer(const ggml_tensor* tensor);
bool is_on_layers_device(const ggml_tensor* tensor);

/// ggml's interface has no way to refuse a tensor's data. This says whether a buffer that is still there had to.
bool has_loading_failed();

/// Whether weights have arrived since the last call. llama.cpp also loads models without data, to measure them.
bool take_news_of_weights();

}  // namespace symfuse::llama
