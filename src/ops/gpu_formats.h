#pragma once

// GPUs have floats, and int8 with a scale for each output. These refuse the rest by name.

#include <cmath>
#include <vector>

#include "base/errors.h"
#include "kernels/formats/format.h"
#include "runtime/gpu/devices.h"

namespace symfuse::detail {

inline void check_gpu_quantization(Quantization quantize) {
  require(quantize == Quantization::kNone || quantize == Quantization::kInt8, "quantize is {}, and GPUs have only int8",
          quantizer(quantize).info.name);
}

/// Its views are on the host, or really on `device`.
inline void check_gpu_weight(std::string_view name, const Weight& weight, Device device) {
  require(weight.format.empty(), "{} has the format {}, and GPUs have only floats and int8 without a format", name,
          weight.format);
  require(!is_given(weight.bias), "{} has a bias, which GPUs do not support", name);
  if (!weight.data.device().is_cpu()) check_resident(name, weight.data, device);
  if (!weight.scales.device().is_cpu()) check_resident(fmt::format("{}.scales", name), weight.scales, device);
}

/// Checks the scales of a matrix that has been packed on the default stream, the GPU's own among them.
inline void check_gpu_scales(Gpu& gpu, std::string_view name, const void* scales, int64_t count) {
  std::vector<float> copy(count);
  if (count > 0) gpu.copy(copy.data(), scales, 4 * count, {});
  gpu.wait(Stream());
  for (int64_t i = 0; i < count; ++i)
    require(std::isfinite(copy[i]), "the scale of {} is {} at [{}]: weights and their scales must be finite", name,
            copy[i], i);
}

}  // namespace symfuse::detail
