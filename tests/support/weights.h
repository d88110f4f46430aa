#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <ostream>
#include <string>

#include <symfuse/weight.h>

#include "support/values.h"

namespace symfuse::test {

/// A way to hold weights: a format, and the choices that it leaves.
struct Scheme {
  std::string format;
  /// For scales that lie apart from the codes.
  int bits = 0;
  int64_t group_size = 0;
  DType scales = DType::kUInt8;
  int64_t group_outputs = 0;
  bool zero_points = false;
  bool shuffled = false;

  /// The nearest number of inputs, from this one up, that it can have.
  int64_t inputs_from(int64_t inputs) const {
    const int64_t step = bits == 0 ? info().block_inputs : 1;
    return (inputs + step - 1) / step * step;
  }
  bool has_integer_codes() const { return !format.ends_with("fp8") && info().block_inputs != 1; }
  FormatInfo info() const { return *std::ranges::find(weight_formats(), format, &FormatInfo::name); }

  friend std::ostream& operator<<(std::ostream& out, const Scheme& scheme) {
    return out << scheme.format << " (" << scheme.bits << " bits apart, groups of " << scheme.group_size << ')';
  }
};

/// Every format, with every type of scale and every way in which a group can lie in a stage.
inline std::vector<Scheme> all_schemes() {
  std::vector<Scheme> schemes = {{"int4", 4, 32, DType::kBFloat16},
                                 {"int4", 4, 128, DType::kFloat16, 0, true, true},
                                 {"int4", 4, 48, DType::kFloat32, 0, true},
                                 {"int8_groups", 8, 16, DType::kFloat16, 0, true},
                                 {"int8_groups", 8, 0, DType::kFloat32},
                                 {"fp8", 8, 128, DType::kFloat32, 128},
                                 {"fp8", 8, 16, DType::kUInt8, 3},
                                 {"mxfp8", 8, 32},
                                 {"mxfp4", 4, 32},
                                 {"nvfp4", 4, 16}};
  for (const FormatInfo& info : weight_formats()) {
    if (info.block_bytes > 0) schemes.push_back({std::string(info.name)});
  }
  return schemes;
}

/// A stack of matrices of random bits, whose values are finite and of the order of 1 / sqrt(inputs).
class RandomWeight {
 public:
  RandomWeight(const Scheme& scheme, const Dims& shape, std::mt19937_64& random, bool biased = false)
      : values_(DType::kFloat32, shape) {
    weight_.format = scheme.format;
    weight_.inputs = shape[2];
    scheme.bits == 0 ? make_blocks(scheme, shape, random) : make_codes_and_scales(scheme, shape, random);
    dequantize(values_.view(), weight_);
    float largest = 0;
    for (int64_t i = 0; i < values_.count(); ++i) largest = std::max(largest, std::abs(values_[i]));
    const float deviation = 1 / std::sqrt(static_cast<float>(shape[2]));
    weight_.global_scale =
        keep(Values::random(DType::kFloat32, {shape[0], shape[1]}, random, 4 * deviation / (largest + 1e-9F)));
    if (biased) weight_.bias = keep(Values::random(DType::kFloat32, {shape[0], shape[1]}, random));
    dequantize(values_.view(), weight_);
  }

  const Weight& weight() const { return weight_; }
  const Values& values() const { return values_; }

  /// One output of an expert's product with `x`, bias included.
  double times(int64_t expert, int64_t output, const std::vector<double>& x) const {
    const int64_t row = expert * values_.size(1) + output;
    const auto* biases = static_cast<const float*>(weight_.bias.data());
    double sum = biases != nullptr ? biases[row] : 0;
    for (int64_t k = 0; k < std::ssize(x); ++k) sum += values_[row * values_.size(2) + k] * x[k];
    return sum;
  }

  /// One expert's, without their axis.
  Weight matrix(int64_t expert) const {
    Weight one = weight_;
    for (ConstTensorView* view :
         {&one.data, &one.scales, &one.zero_points, &one.group_index, &one.global_scale, &one.bias}) {
      if (view->rank() == 0) continue;
      const auto rest = [](const Dims& dims) { return Dims(std::span(dims.begin() + 1, dims.end())); };
      *view = {static_cast<const std::byte*>(view->data()) + expert * view->stride(0) * size_of(view->dtype()),
               view->dtype(), rest(view->shape()), rest(view->strides())};
    }
    return one;
  }

 private:
  ConstTensorView keep(Values values) {
    return parts_.emplace_back(std::make_shared<Values>(std::move(values)))->view();
  }

  template <class Byte>
  ConstTensorView keep_bytes(const Dims& shape, Byte byte) {
    Values values(DType::kUInt8, shape);
    for (int64_t i = 0; i < values.count(); ++i) *values.at(i) = static_cast<std::byte>(byte(i));
    return keep(std::move(values));
  }

  /// Draws a pool of blocks, keeping those whose largest value is within a factor of 16.
  void make_blocks(const Scheme& scheme, const Dims& shape, std::mt19937_64& random) {
    constexpr int64_t kPool = 23;
    const int64_t inputs = scheme.info().block_inputs;
    const int64_t bytes = scheme.info().block_bytes;
    std::vector<std::uint8_t> pool;
    std::vector<std::uint8_t> block(bytes);
    std::vector<float> values(inputs);
    while (std::ssize(pool) < kPool * bytes) {
      for (std::uint8_t& byte : block) byte = random();
      dequantize({values.data(), {1, inputs}}, {.data = {block.data(), {1, bytes}}, .format = scheme.format});
      if (std::ranges::all_of(values, [](float value) { return std::abs(value) < 16; }) &&
          std::ranges::any_of(values, [](float value) { return std::abs(value) > 1; })) {
        pool.insert(pool.end(), block.begin(), block.end());
      }
    }
    int64_t chosen = 0;
    weight_.data = keep_bytes({shape[0], shape[1], shape[2] / inputs * bytes}, [&](int64_t i) {
      if (i % bytes == 0) chosen = static_cast<int64_t>(random() % kPool);
      return pool[chosen * bytes + i % bytes];
    });
  }

  void make_codes_and_scales(const Scheme& scheme, const Dims& shape, std::mt19937_64& random) {
    const auto groups = [](int64_t count, int64_t size) { return size == 0 ? 1 : (count + size - 1) / size; };
    // Among e4m3 codes there is no NaN, and zeros and subnormals are so rare that some blocks have none.
    const auto e4m3 = [&] { return (random() % 1000 == 0 ? random() % 8 : 8 + random() % 119) + random() % 2 * 128; };
    weight_.data = keep_bytes({shape[0], shape[1], groups(shape[2], 8 / scheme.bits)},
                              [&](int64_t) { return scheme.format.ends_with("fp8") ? e4m3() : random(); });
    weight_.group_size = scheme.group_size;
    weight_.group_outputs = scheme.group_outputs;
    const Dims grid{shape[0], groups(shape[1], std::max<int64_t>(scheme.group_outputs, 1)),
                    groups(shape[2], scheme.group_size)};
    weight_.scales = scheme.scales != DType::kUInt8 ? keep(Values::random(scheme.scales, grid, random))
                                                    : keep_bytes(grid, [&](int64_t) { return 123 + random() % 4; });
    if (scheme.zero_points)
      weight_.zero_points = keep_bytes(grid, [&](int64_t) { return random() % (1 << scheme.bits); });
    if (!scheme.shuffled) return;
    Values index(DType::kInt32, {shape[0], shape[2]});
    for (int64_t expert = 0; expert < shape[0]; ++expert) {
      const std::span row(reinterpret_cast<std::int32_t*>(index.at(expert * shape[2])), shape[2]);
      for (int64_t i = 0; i < shape[2]; ++i) row[i] = static_cast<std::int32_t>(i / scheme.group_size);
      if (expert != 1) std::ranges::shuffle(row, random);
    }
    weight_.group_index = keep(std::move(index));
  }

  std::vector<std::shared_ptr<Values>> parts_;
  Weight weight_;
  Values values_;
};

}  // namespace symfuse::test
