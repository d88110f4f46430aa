#include "backend/gpu/arrivals.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "backend/gpu/devices.h"

namespace symfuse::llama {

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
  const auto start = [](Input& input) {
    if (std::exchange(input.has_started, true)) return;
    ggml_backend_tensor_get_async(input.from, input.original, input.copy->data, 0, ggml_nbytes(input.original));
  };
  std::ranges::for_each(inputs_ | std::views::filter(is_due), start);
  for (ggml_backend_t idle = nullptr; const Input& input : inputs_) {
    if (input.arrived) {
      ggml_backend_event_synchronize(input.arrived.get());
    } else if (input.from != idle) {
      ggml_backend_synchronize(idle = input.from);
    }
  }
  std::erase_if(inputs_, is_due);

  // With Vulkan, a copy starts only at an event, and to wait for the stream would wait for all that the GPU has got
  // since.
  for (Input& input : inputs_) {
    start(input);
    input.arrived.reset(ggml_backend_event_new(ggml_backend_get_device(input.from)));
    if (input.arrived) ggml_backend_event_record(input.arrived.get(), input.from);
  }
}

}  // namespace symfuse::llama
