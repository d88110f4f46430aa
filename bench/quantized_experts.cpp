#include "quantized_experts.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include "ggml_layer.h"

namespace bench {
namespace {

using symfuse::DType;
using Bytes = std::vector<std::uint8_t>;

constexpr int64_t kPoolValues = 1021 * 256;  // A prime number of the longest blocks, so that no two experts are alike.
constexpr float kDeviation = 0.02F;

std::vector<float> normal_values(float deviation) {
  const Buffer values = Buffer::random(DType::kFloat32, kPoolValues, 1, deviation);
  return {values.data<float>(), values.data<float>() + kPoolValues};
}

/// e4m3 is the top of an fp16 whose exponent is 8 less, subnormals included.
std::uint8_t to_e4m3(float value) {
  const unsigned half = std::bit_cast<std::uint16_t>(symfuse::Float16(std::min(std::abs(value), 448.0F) / 256));
  return (std::signbit(value) ? 0x80 : 0) | (half + 0x40) >> 7;
}

std::uint8_t to_int4(float value) { return std::clamp<long>(std::lrint(value) + 8, 0, 15); }

/// Both matrices repeat `pool`, which holds kPoolValues.
Experts repeat_codes(const MoeShape& shape, const std::string& format, const Bytes& pool) {
  const auto bytes_of = [&](int64_t values) { return values * std::ssize(pool) / kPoolValues; };
  const int64_t total = bytes_of(shape.experts * 2 * shape.intermediate * shape.hidden);
  const Buffer codes(total);
  for (int64_t done = 0; done < total; done += std::ssize(pool)) {
    std::copy_n(pool.data(), std::min(std::ssize(pool), total - done), codes.data<std::uint8_t>() + done);
  }
  const auto weight = [&](int64_t outputs, int64_t inputs) {
    return symfuse::Weight{.data = {codes.data<std::uint8_t>(), {shape.experts, outputs, bytes_of(inputs)}},
                           .format = format};
  };
  return {{weight(2 * shape.intermediate, shape.hidden), weight(shape.hidden, shape.intermediate)},
          bytes_of(shape.weights_per_expert()),
          {codes}};
}

/// Gives each group a scale near `typical`.
template <class T>
Experts with_scales(Experts experts, const MoeShape& shape, int64_t group_outputs, int64_t group_size, float typical) {
  const auto add = [&](symfuse::Weight& weight, int64_t inputs) {
    const symfuse::Dims grid{shape.experts, weight.data.size(1) / group_outputs, inputs / group_size};
    const int64_t count = grid[0] * grid[1] * grid[2];
    T* const scales = experts.memory.emplace_back(count * sizeof(T)).template data<T>();
    for (int64_t i = 0; i < count; ++i) scales[i] = T(typical * (0.75F + static_cast<float>(i % 61) / 120));
    weight.scales = {scales, grid};
    weight.group_size = group_size;
    weight.group_outputs = group_outputs;
    experts.bytes_each += grid[1] * grid[2] * sizeof(T);
  };
  add(experts.weights.gate_up, shape.hidden);
  add(experts.weights.down, shape.intermediate);
  return experts;
}

}  // namespace

Experts gguf_experts(const MoeShape& shape, const std::string& format) {
  return repeat_codes(shape, format, quantize_with_ggml(format, normal_values(kDeviation)));
}

Experts fp8_experts(const MoeShape& shape) {
  constexpr float kCodeDeviation = 112;  // The largest of a block's values is about 4 deviations, and becomes 448.
  Bytes pool(kPoolValues);
  std::ranges::transform(normal_values(kCodeDeviation), pool.begin(), to_e4m3);
  return with_scales<float>(repeat_codes(shape, "fp8", pool), shape, 128, 128, kDeviation / kCodeDeviation);
}

Experts int4_experts(const MoeShape& shape, int64_t group_size) {
  constexpr float kCodeDeviation = 3;
  const std::vector<float> values = normal_values(kCodeDeviation);
  Bytes pool(kPoolValues / 2);
  for (std::size_t i = 0; i < pool.size(); ++i) pool[i] = to_int4(values[2 * i]) | to_int4(values[2 * i + 1]) << 4;
  return with_scales<symfuse::BFloat16>(repeat_codes(shape, "int4", pool), shape, 1, group_size,
                                        kDeviation / kCodeDeviation);
}

}  // namespace bench
