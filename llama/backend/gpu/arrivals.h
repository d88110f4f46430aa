#pragma once

#include <ggml-cpp.h>

#include <vector>

namespace symfuse::llama {

/// The inputs of a graph that are on their way from GPUs to main memory. ggml's scheduler would copy them one at a
/// time, and wait for each. Here they are waited for together, and a long batch's tokens only once the PEs need them.
///
/// The scheduler gives the GPUs no further work until that graph has run, so the originals stay valid as long.
class Arrivals {
 public:
  /// Takes over a copy from the scheduler. False if it is not from a GPU to main memory.
  bool expect(ggml_backend_t from, const ggml_tensor& original, ggml_tensor& copy);

  /// Null if the tensor is not expected.
  const ggml_tensor* original_of(const ggml_tensor& copy) const;

  /// Waits for all inputs but `later`, which it only sets going.
  void wait(const ggml_tensor* later = nullptr);

 private:
  struct Input {
    ggml_backend_t from;
    const ggml_tensor* original;
    ggml_tensor* copy;
    bool has_started = false;
    ggml_backend_event_ptr arrived{};  ///< Only for one that is waited for later, and only if the GPU has events.
  };

  std::vector<Input> inputs_;
};

}  // namespace symfuse::llama
