#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "workload.h"

namespace bench {

/// `format` is one of GGUF's types, and `values` fill whole blocks.
std::vector<std::uint8_t> quantize_with_ggml(const std::string& format, std::span<const float> values);

/// The MoE block of llama.cpp after its router, on ggml's CPU back end, with a copy of the weights on huge pages.
class GgmlLayer {
 public:
  /// One for each way in which ggml can hold these experts, which are in one of GGUF's types: as they are, and
  /// repacked if it has kernels for that.
  static std::vector<GgmlLayer> all_ways(const symfuse::Team& world, const MoeShape& shape, const Experts& experts);

  const std::string& name() const;

  /// Plans a call on the tokens of `batch`, which are fp32. The call takes the routes of a copy of `batch`, and returns
  /// the output, which is valid until the next.
  std::function<std::span<const float>(const Batch&)> plan(const Batch& batch) const;

 private:
  struct Impl;
  explicit GgmlLayer(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}
  std::shared_ptr<const Impl> impl_;
};

}  // namespace bench
