#pragma once

// What symfuse leaves to the GPUs that ggml has, and which of them it shares long batches with.

#include <ggml-backend.h>

#include <span>
#include <string>

namespace symfuse::llama {

/// An RPC server counts as one, and symfuse's own devices do not.
bool is_a_gpu(ggml_backend_dev_t device);

/// Whether ggml has any.
bool is_beside_a_gpu();

/// Beside a GPU, the layers that llama.cpp offloads are for that, unless the user names symfuse in `-dev`.
bool takes_layers();

/// With `-sm tensor` and no `-dev`, llama.cpp would split tensors over every device that has a buffer type.
bool takes_weights();

/// llama.cpp's cache of experts on the GPU needs them in its own memory.
bool takes_experts();

struct Partner {
  ggml_backend_device* gpu;  ///< Null if the PEs do all.
  std::string sentence;      ///< For the line at start-up.
};

/// Among the back ends of a scheduler, which `offloads` unless the user has turned that off.
Partner choose_partner(std::span<const ggml_backend_t> backends, bool offloads);

}  // namespace symfuse::llama
