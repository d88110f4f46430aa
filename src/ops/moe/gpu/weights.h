#pragma once

#include <span>

#include "ops/moe/projections.h"
#include "runtime/gpu/devices.h"

namespace symfuse::detail {

/// A stack of matrices on a GPU, [experts, outputs, inputs], both padded with zeros, and their scales if they are int8.
class GpuWeights {
 public:
  GpuWeights() = default;
  /// `shape` is [experts, parts, outputs of a part, inputs]. The parts of a matrix are padded one by one.
  GpuWeights(Gpu& gpu, DType type, const Dims& shape);

  /// Fills the experts from `first` on, from the GPU or the host.
  void pack(Gpu& gpu, int64_t first, std::span<const Stack> parts);

  DType type() const { return type_; }
  int64_t outputs() const { return outputs_; }
  int64_t inputs() const { return inputs_; }
  int64_t bytes() const { return memory_.size(); }

  /// [inputs, outputs], as a GEMM takes it.
  task::Input matrix(int64_t expert) const { return {row(expert * outputs_), type_, 1, inputs_}; }
  /// [experts, outputs], or null.
  const float* scales() const { return scales_; }

 private:
  struct Staging;

  std::byte* row(int64_t index) const { return memory_.data() + index * inputs_ * size_of(type_); }
  void pack_rows(Gpu& gpu, Staging& staging, int64_t first_row, const ConstTensorView& source) const;

  DType type_ = DType::kInt8;
  int64_t height_ = 0;  ///< Of a part, without padding.
  int64_t outputs_ = 0;
  int64_t inputs_ = 0;
  GpuBuffer memory_;
  float* scales_ = nullptr;
};

}  // namespace symfuse::detail
