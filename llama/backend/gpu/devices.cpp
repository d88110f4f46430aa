#include "backend/gpu/devices.h"

#include <ggml-backend-impl.h>

#include <algorithm>

#include <fmt/core.h>

#include "backend/report.h"
#include "job/start.h"

namespace symfuse::llama {
namespace {

/// An RPC server does not.
bool asks_for_long_batches(ggml_backend_dev_t gpu) { return gpu->iface.offload_op != nullptr; }

}  // namespace

bool is_a_gpu(ggml_backend_dev_t device) {
  if (device->reg != nullptr && std::string_view(ggml_backend_reg_name(device->reg)) == kDeviceName) return false;
  const auto type = ggml_backend_dev_type(device);
  return type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU;
}

bool is_beside_a_gpu() {
  for (std::size_t i = 0; i < ggml_backend_dev_count(); ++i) {
    if (is_a_gpu(ggml_backend_dev_get(i))) return true;
  }
  return false;
}

bool takes_layers() { return takes_weights() && (job_plan().devices.name_symfuse || !is_beside_a_gpu()); }
bool takes_weights() { return !job_plan().devices.split_tensors_over_all; }
bool takes_experts() { return !job_plan().devices.cache_experts || !is_beside_a_gpu(); }

Partner choose_partner(std::span<const ggml_backend_t> backends, bool offloads) {
  std::vector<ggml_backend_dev_t> gpus;
  for (const ggml_backend* const backend : backends) {
    if (is_a_gpu(backend->device)) gpus.push_back(backend->device);
  }
  if (gpus.empty()) return {nullptr, "llama.cpp uses no GPU that could share long batches"};
  const auto willing = std::ranges::find_if(gpus, asks_for_long_batches);
  ggml_backend_device* const gpu = willing != gpus.end() ? *willing : gpus[0];
  const char* const name = ggml_backend_dev_name(gpu);
  const std::optional<double> share = job_plan().gpu_share;

  const auto none = [&](std::string_view reason) {
    return Partner{nullptr, fmt::format("{} gets no share of long batches, since {}", name, reason)};
  };
  if (!offloads) return none("llama.cpp's offloading of operations is off");
  if (share == 0.0) return none("SYMFUSE_GPU_SHARE is 0");
  if (share) return {gpu, fmt::format("{} gets {:g}% of the experts' rows in long batches", name, 100 * *share)};
  if (!asks_for_long_batches(gpu)) return none("it asks for none");
  return {gpu,
          fmt::format("{} shares long batches with the PEs, as far as their measured rates make that faster", name)};
}

}  // namespace symfuse::llama
