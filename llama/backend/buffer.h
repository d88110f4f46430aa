#pragma once

// The buffer type in which llama.cpp puts the weights that symfuse takes. They are packed as they arrive, and their
// addresses in the buffer lead nowhere. Any other tensor that lands here, as an adapter's do, is ordinary memory.

#include <ggml-backend-impl.h>

#include "backend/selection.h"
#include "job/orders.h"

namespace symfuse::llama {

struct PackedTensor {
  Role role;
  std::array<WeightId, 2> ids{};  ///< Of the gate and of up, if it has both.
  int count = 0;                  ///< 0 until it has been packed.
};

ggml_backend_buffer_type_t weights_buffer_type(ggml_backend_dev_t device);

/// Whether a tensor, or what it is a view of, lies in such a buffer.
bool is_in_our_buffer(const ggml_tensor* tensor);

/// Null for a view, and for any tensor that is not packed.
const PackedTensor* packed(const ggml_tensor* tensor);

/// ggml's interface has no way to refuse a tensor's data. This says whether a buffer that is still there had to.
bool has_loading_failed();

/// Whether a buffer has been made since the last call. llama.cpp also loads models without data, to measure them.
bool take_news_of_weights();

}  // namespace symfuse::llama
