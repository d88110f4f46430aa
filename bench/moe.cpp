// The MoE layer beside oneDNN's GEMMs and the memory's bandwidth. Shapes are totals, which the PEs share out.

#include <algorithm>

#include "bandwidth.h"
#include "onednn.h"
#include "workload.h"

namespace bench {
namespace {

using symfuse::DType;
using symfuse::Team;

constexpr MoeShape kReference{4, 7168, 2048, 8, DType::kFloat16, true};

/// A layer with random weights, and one batch for it.
struct Workload {
  Workload(const Team& world, const MoeShape& shape, DType weights, int64_t tokens)
      : layer(make_layer(world, shape, plain_experts(world, shape, weights))),
        batch(world, shape, tokens / world.size()) {}

  Contender by_operations(const std::string& name = "symfuse") {
    return {name, [this, work = batch.giga_operations()] {
              batch.forward(layer);
              return work;
            }};
  }

  Contender by_calls(const std::string& name = "symfuse") {
    return repeated(name, 1, [this] { batch.forward(layer); });
  }

  symfuse::MoeLayer layer;
  Batch batch;
};

void reference_shape(const Team& world) {
  Workload workload(world, kReference, DType::kInt8, 128);
  const auto gemms_alone = [&](const std::string& name, Primitive primitive) {
    std::vector<std::function<void()>> gemms;
    for (const int64_t expert : symfuse::local_experts(world, kReference.experts)) {
      const int64_t rows = workload.batch.rows()[expert];
      gemms.push_back(onednn_gemm(primitive, DType::kInt8, rows, kReference.hidden, 2 * kReference.intermediate));
      gemms.push_back(onednn_gemm(primitive, DType::kInt8, rows, kReference.intermediate, kReference.hidden));
    }
    return Contender{name, [gemms, work = workload.batch.giga_operations()] {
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
  Workload workload(world, kManyExperts, DType::kBFloat16, 512);
  const DType type = has_bf16_products(world) ? DType::kBFloat16 : DType::kFloat32;  // Whichever is faster here.
  const std::string library = "oneDNN " + std::string(name_of(type)) + " GEMM, 2048 cubed";
  const auto large_gemm = [&](const std::string& name, Primitive primitive) {
    constexpr int64_t kSize = 2048;
    return Contender{name, [gemm = onednn_gemm(primitive, type, kSize, kSize, kSize), pes = world.size()] {
                       gemm();
                       return 2e-9 * kSize * kSize * kSize * pes;
                     }};
  };
  measure(world, {"MoE, 128 experts, 512 tokens, bf16",
                  "GFLOP/s",
                  workload.by_operations(),
                  {{large_gemm(library + " (matmul)", Primitive::kMatmul),
                    large_gemm(library + " (1x1 convolution)", Primitive::kConvolution)}}});
}

void one_token(const Team& world, DType weights) {
  constexpr int kCalls = 24;
  Workload workload(world, kManyExperts, weights, world.size());
  const int64_t expert_bytes = kManyExperts.weights_per_expert() * size_of(weights);
  const auto decode = [&] {
    int64_t experts = 0;
    for (int call = 0; call < kCalls; ++call) {
      workload.batch.reroute();
      workload.batch.forward(workload.layer);
      experts += std::ranges::max(workload.batch.active_experts());
    }
    return 1e-9 * static_cast<double>(experts * expert_bytes);
  };

  // The busiest PE reads faster once the others are done. So for the ceiling, PE p reads what the p-th busiest does.
  std::vector<int64_t> bytes(world.size());
  for (int call = 0; call < kCalls; ++call) {
    workload.batch.reroute();
    std::vector<int64_t> active = workload.batch.active_experts();
    std::sort(active.rbegin(), active.rend());
    for (int pe = 0; pe < world.size(); ++pe) bytes[pe] += active[pe] * expert_bytes;
  }
  measure(world, {"MoE, 128 experts, 1 token per PE, " + std::string(name_of(weights)),
                  "GB/s",
                  {"symfuse", decode},
                  {streaming_reads(world, bytes[world.pe()], 1e-9 * static_cast<double>(bytes[0]))}});
}

void scaling(const Team& world) {
  Workload usual(world, kReference, DType::kInt8, 128);
  Workload tenfold(world, kReference, DType::kInt8, 1280);
  measure(world, {"MoE, reference shape, 10 times the tokens",
                  "GOP/s",
                  tenfold.by_operations(),
                  {{usual.by_operations("symfuse at the reference shape")}}});

  Workload odd(world, {16, 2048, 176, 4, DType::kBFloat16}, DType::kBFloat16, 1024);
  Workload even(world, {16, 2048, 192, 4, DType::kBFloat16}, DType::kBFloat16, 1024);
  measure(world, {"MoE, intermediate size 176", "us", odd.by_calls(), {{even.by_calls("symfuse at 192")}}});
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
