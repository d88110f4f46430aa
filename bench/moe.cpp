// The MoE layer beside oneDNN's GEMMs and the memory's bandwidth. Shapes are totals, which the PEs share out.

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "bandwidth.h"
#include "harness.h"
#include "onednn.h"

namespace bench {
namespace {

using symfuse::DType;
using symfuse::Team;

struct Shape {
  int64_t experts;
  int64_t hidden;
  int64_t intermediate;
  int64_t slots;
  DType dtype;
  DType weights;
  bool ids_repeat = false;

  double operations_per_row() const { return 6.0 * static_cast<double>(hidden * intermediate); }
};

constexpr Shape kReference{4, 7168, 2048, 8, DType::kFloat16, DType::kInt8, true};
constexpr Shape kManyExperts{128, 2048, 768, 8, DType::kBFloat16, DType::kBFloat16};

/// A layer with random weights, and a batch for it. Every PE knows every PE's routing.
class Workload {
 public:
  Workload(const Team& world, const Shape& shape, int64_t tokens_per_pe)
      : world_(world),
        shape_(shape),
        tokens_(tokens_per_pe),
        owners_(symfuse::Placement().owners(shape.experts, world.size())),
        layer_(make_layer(world, shape)),
        x_(Buffer::random(shape.dtype, tokens_ * shape.hidden, world.pe())),
        out_(tokens_ * shape.hidden * size_of(shape.dtype)),
        ids_(world.size() * tokens_ * shape.slots),
        factors_(tokens_ * shape.slots, 0.125F) {
    reroute();
  }

  void reroute() {
    for (auto token = ids_.begin(); token != ids_.end(); token += shape_.slots) {
      for (auto slot = token; slot != token + shape_.slots; ++slot) {
        do {
          *slot = static_cast<std::int32_t>(random_() % shape_.experts);
        } while (!shape_.ids_repeat && std::find(token, slot, *slot) != slot);
      }
    }
  }

  void forward() {
    const symfuse::Dims rows{tokens_, shape_.hidden};
    const symfuse::Dims slots{tokens_, shape_.slots};
    layer_.forward({out_.data(), shape_.dtype, rows}, {x_.data(), shape_.dtype, rows},
                   {&ids_[world_.pe() * tokens_ * shape_.slots], slots}, {factors_.data(), slots});
  }

  /// Distinct tokens for each expert.
  std::vector<int64_t> rows() const {
    std::vector<int64_t> rows(shape_.experts);
    for (auto token = ids_.begin(); token != ids_.end(); token += shape_.slots) {
      for (const std::int32_t id : std::set(token, token + shape_.slots)) ++rows[id];
    }
    return rows;
  }

  double giga_operations() const {
    const std::vector<int64_t> all = rows();
    return static_cast<double>(std::accumulate(all.begin(), all.end(), int64_t{0})) * shape_.operations_per_row() / 1e9;
  }

  /// The weights that the busiest PE must read.
  double active_gigabytes() const {
    std::vector<int> active(world_.size());
    for (const std::int32_t id : std::set(ids_.begin(), ids_.end())) ++active[owners_[id]];
    const int64_t expert_bytes = 3 * shape_.hidden * shape_.intermediate * size_of(shape_.weights);
    return static_cast<double>(*std::max_element(active.begin(), active.end()) * expert_bytes) / 1e9;
  }

  Contender by_operations(const std::string& name = "symfuse") {
    return {name, [this, work = giga_operations()] {
              forward();
              return work;
            }};
  }

 private:
  static symfuse::MoeLayer make_layer(const Team& world, const Shape& shape) {
    const int64_t experts = std::ssize(symfuse::local_experts(world, shape.experts));
    const int64_t h = shape.hidden;
    const int64_t i = shape.intermediate;
    const Buffer data = Buffer::random(shape.weights, 2 * experts * h * i, world.pe(), 0.02F);
    const Buffer scales = Buffer::random(DType::kFloat32, experts * std::max(h, 2 * i), world.pe(), 3e-4F);
    const auto weight = [&](int64_t outputs, int64_t inputs) {
      symfuse::Weight weight{{data.data(), shape.weights, {experts, outputs, inputs}}};
      if (shape.weights == DType::kInt8) weight.scales = {scales.data<float>(), {experts, outputs}};
      return weight;
    };
    return {world, {shape.experts, h, i, shape.dtype}, {weight(2 * i, h), weight(h, i)}};
  }

  Team world_;
  Shape shape_;
  int64_t tokens_;
  std::vector<int> owners_;
  symfuse::MoeLayer layer_;
  Buffer x_;
  Buffer out_;
  std::vector<std::int32_t> ids_;
  std::vector<float> factors_;
  std::mt19937_64 random_{1};
};

void reference_shape(const Team& world) {
  Workload workload(world, kReference, 128 / world.size());
  const auto gemms_alone = [&](const std::string& name, Primitive primitive) {
    std::vector<std::function<void()>> gemms;
    for (const int64_t expert : symfuse::local_experts(world, kReference.experts)) {
      const int64_t rows = workload.rows()[expert];
      gemms.push_back(onednn_gemm(primitive, DType::kInt8, rows, kReference.hidden, 2 * kReference.intermediate));
      gemms.push_back(onednn_gemm(primitive, DType::kInt8, rows, kReference.intermediate, kReference.hidden));
    }
    return Contender{name, [gemms, work = workload.giga_operations()] {
                       for (const auto& gemm : gemms) gemm();
                       return work;
                     }};
  };
  measure(world, {"MoE, reference shape, int8",
                  "GOP/s",
                  workload.by_operations(),
                  {{gemms_alone("oneDNN u8 x s8 GEMMs alone (matmul)", Primitive::kMatmul),
                    gemms_alone("oneDNN u8 x s8 GEMMs alone (1x1 convolution)", Primitive::kConvolution)}}});
}

void many_experts(const Team& world) {
  Workload workload(world, kManyExperts, 512 / world.size());
  const auto large_gemm = [&](const std::string& name, Primitive primitive) {
    constexpr int64_t kSize = 2048;
    return Contender{name, [gemm = onednn_gemm(primitive, DType::kFloat32, kSize, kSize, kSize), pes = world.size()] {
                       gemm();
                       return 2e-9 * kSize * kSize * kSize * pes;
                     }};
  };
  measure(world, {"MoE, 128 experts, 512 tokens, bf16",
                  "GFLOP/s",
                  workload.by_operations(),
                  {{large_gemm("oneDNN fp32 GEMM, 2048 cubed (matmul)", Primitive::kMatmul),
                    large_gemm("oneDNN fp32 GEMM, 2048 cubed (1x1 convolution)", Primitive::kConvolution)}}});
}

void one_token(const Team& world, DType weights) {
  Shape shape = kManyExperts;
  shape.weights = weights;
  Workload workload(world, shape, 1);
  const auto decode = [&] {
    double gigabytes = 0;
    for (int call = 0; call < 24; ++call) {
      workload.reroute();
      workload.forward();
      gigabytes += workload.active_gigabytes();
    }
    return gigabytes;
  };
  measure(world, {"MoE, 128 experts, 1 token per PE, " + std::string(name_of(weights)),
                  "GB/s",
                  {"symfuse", decode},
                  {streaming_reads(world.threads())}});
}

void scaling(const Team& world) {
  Workload usual(world, kReference, 128 / world.size());
  Workload tenfold(world, kReference, 1280 / world.size());
  measure(world, {"MoE, reference shape, 10 times the tokens",
                  "GOP/s",
                  tenfold.by_operations(),
                  {{usual.by_operations("symfuse at the reference shape")}}});

  Workload odd(world, {16, 2048, 176, 4, DType::kBFloat16, DType::kBFloat16}, 1024 / world.size());
  Workload even(world, {16, 2048, 192, 4, DType::kBFloat16, DType::kBFloat16}, 1024 / world.size());
  const auto call = [](Workload& workload) { return [&workload] { return workload.forward(), 1.0; }; };
  measure(world,
          {"MoE, intermediate size 176", "us", {"symfuse", call(odd)}, {{Contender{"symfuse at 192", call(even)}}}});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return guarded([&] {
    const Team world = symfuse::init();
    configure_onednn(world);
    if (wanted(argc, argv, "reference")) reference_shape(world);
    if (wanted(argc, argv, "prefill")) many_experts(world);
    if (wanted(argc, argv, "decode")) {
      one_token(world, DType::kBFloat16);
      one_token(world, DType::kInt8);
    }
    if (wanted(argc, argv, "scaling")) scaling(world);
    world.close();
  });
}
