#pragma once

#include <random>
#include <string>
#include <vector>

#include "harness.h"

namespace bench {

/// Of a MoE layer. The experts are a total, which the PEs share out.
struct MoeShape {
  int64_t experts;
  int64_t hidden;
  int64_t intermediate;
  int64_t slots;
  symfuse::DType dtype;
  bool ids_repeat = false;

  int64_t weights_per_expert() const { return 3 * hidden * intermediate; }
};

/// A layer of Qwen3-30B-A3B.
inline constexpr MoeShape kManyExperts{128, 2048, 768, 8, symfuse::DType::kBFloat16};

/// This PE's experts, as a checkpoint holds them.
struct Experts {
  symfuse::MoeWeights weights;
  int64_t bytes_each = 0;
  std::vector<Buffer> memory;
  symfuse::Arithmetic arithmetic = symfuse::Arithmetic::kStandard;
};

/// Random experts of floats, or of int8 with a scale for each output, in the narrow arithmetic.
Experts plain_experts(const symfuse::Team& world, const MoeShape& shape, symfuse::DType type);

symfuse::MoeLayer make_layer(const symfuse::Team& world, const MoeShape& shape, const Experts& experts,
                             bool quantize_activations = false, const symfuse::Placement& placement = {});

/// Random tokens and their routes. Every PE knows every PE's routes. Copies share the tokens and the output, and go on
/// to draw the same routes.
class Batch {
 public:
  Batch(const symfuse::Team& world, const MoeShape& shape, int64_t tokens_per_pe)
      : Batch(world.pe(), world.size(), shape, tokens_per_pe) {}
  /// The same batch on whichever PE makes it.
  Batch(const MoeShape& shape, int64_t tokens) : Batch(0, 1, shape, tokens) {}

  /// Draws new routes, to experts that have not been used for a while, and so are in no cache.
  void reroute();

  const symfuse::MoeStats& forward(symfuse::MoeLayer& layer, const symfuse::MoeOptions& options = {}) const {
    return layer.forward(out(), x(), expert_ids(), expert_weights(), options);
  }

  symfuse::TensorView out() const { return {out_.data(), shape_.dtype, {tokens_, shape_.hidden}}; }
  symfuse::ConstTensorView x() const { return {x_.data(), shape_.dtype, {tokens_, shape_.hidden}}; }
  symfuse::ConstTensorView expert_ids() const {
    return {ids_.data() + pe_ * tokens_ * shape_.slots, {tokens_, shape_.slots}};
  }
  symfuse::ConstTensorView expert_weights() const { return {factors_.data(), {tokens_, shape_.slots}}; }

  /// Distinct tokens for each expert.
  std::vector<int64_t> rows() const;
  double giga_operations() const;
  /// How many of its experts each PE must read.
  std::vector<int64_t> active_experts() const;

 private:
  Batch(int pe, int pes, const MoeShape& shape, int64_t tokens_per_pe);

  MoeShape shape_;
  int pe_;
  int pes_;
  int64_t tokens_;
  Buffer x_;
  Buffer out_;
  std::vector<std::int32_t> ids_;
  std::vector<float> factors_;
  std::vector<std::int32_t> by_age_;  ///< All experts, the longest unused first.
  std::mt19937_64 random_{1};
};

/// A sample of `calls` calls, each with new routes. Its work is their number.
Contender with_new_routes(const std::string& name, const Batch& batch, int calls,
                          const std::function<void(const Batch&)>& call);

}  // namespace bench
