#include "backend/gpu/arrivals.h"

#include <algorithm>
#include <utility>

#include "backend/gpu/devices.h"

namespace symfuse::llama {

void Arrivals::Input::start() {
  if (!std::exchange(has_started, true))
    ggml_backend_tensor_get_async(from, original, copy->data, 0, ggml_nbytes(original));
}

bool Arrivals::expect(ggml_backend_t from, const ggml_tensor& original, ggml_tensor& copy) {
  if (!is_a_gpu(ggml_backend_get_device(from)) || !ggml_backend_buffer_is_host(copy.buffer) ||
      ggml_backend_buffer_get_type(original.buffer) != ggml_backend_get_default_buffer_type(from))
    return false;
  inputs_.push_back({from, &original, &copy});
  return true;
}

const ggml_tensor* Arrivals::original_of(const ggml_tensor& copy) const {
  const auto found = std::ranges::find(inputs_, &copy, &Input::copy);
  return found != inputs_.end() ? found->original : nullptr;
}

void Arrivals::wait(const ggml_tensor* later) {
  const auto is_due = [&](const Input& input) { return input.copy != later; };
  for (Input& input : inputs_) {
    if (is_due(input)) input.start();
  }
  for (ggml_backend_t idle = nullptr; const Input& input : inputs_) {
    if (input.from != idle && (is_due(input) || !input.has_started)) ggml_backend_synchronize(idle = input.from);
  }
  std::erase_if(inputs_, is_due);
  for (Input& input : inputs_) input.start();
}

}  // namespace symfuse::llama
