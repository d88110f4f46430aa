#include "onednn.h"

#include <dnnl.hpp>

namespace bench {
namespace {

using Desc = dnnl::memory::desc;
using Layout = dnnl::memory::format_tag;
using Type = dnnl::memory::data_type;

struct Plan {
  dnnl::primitive primitive;
  Desc source;
  Desc weights;
  Desc result;
};

Plan make_plan(Primitive primitive, bool int8, int64_t m, int64_t k, int64_t n, const dnnl::engine& engine) {
  const Type a = int8 ? Type::u8 : Type::f32;
  const Type b = int8 ? Type::s8 : Type::f32;
  const Type c = int8 ? Type::s32 : Type::f32;
  if (primitive == Primitive::kMatmul) {
    const dnnl::matmul::primitive_desc plan(
        {{{m, k}, a, Layout::ab}, {{k, n}, b, Layout::any}, {{m, n}, c, Layout::ab}}, engine);
    return {dnnl::matmul(plan), plan.src_desc(), plan.weights_desc(), plan.dst_desc()};
  }
  const dnnl::convolution_forward::primitive_desc plan({dnnl::prop_kind::forward_inference,
                                                        dnnl::algorithm::convolution_direct,
                                                        Desc({1, k, 1, m}, a, Layout::nhwc),
                                                        Desc({n, k, 1, 1}, b, Layout::any),
                                                        Desc({1, n, 1, m}, c, Layout::nhwc),
                                                        {1, 1},
                                                        {0, 0},
                                                        {0, 0}},
                                                       engine);
  return {dnnl::convolution_forward(plan), plan.src_desc(), plan.weights_desc(), plan.dst_desc()};
}

}  // namespace

void configure_onednn(const symfuse::Team& world) {
  configure_openmp(world);
  if (world.isa() == "avx2") dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx2);
  if (world.isa() == "avx512") dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx512_core_vnni);
  if (world.isa() == "avx512bf16") dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx512_core_bf16);
  if (world.isa() == "amx") dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx512_core_amx);
  if (world.isa() == "portable") dnnl_set_max_cpu_isa(dnnl_cpu_isa_sse41);
}

void onednn_sgemm(float* c, const float* a, const float* b, int64_t rows, int64_t depth, int64_t columns) {
  dnnl::error::wrap_c_api(dnnl_sgemm('N', 'N', rows, columns, depth, 1, a, depth, b, columns, 0, c, columns),
                          "sgemm failed");
}

std::function<void()> onednn_gemm(Primitive primitive, symfuse::DType type, int64_t rows, int64_t depth,
                                  int64_t columns) {
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const Plan plan = make_plan(primitive, type == symfuse::DType::kInt8, rows, depth, columns, engine);
  const auto buffers = std::make_shared<std::vector<Buffer>>();
  const auto memory = [&](const Desc& desc) {
    buffers->push_back(Buffer::random(type, static_cast<int64_t>(desc.get_size()) / size_of(type), buffers->size()));
    return dnnl::memory(desc, engine, buffers->back().data());
  };
  const std::unordered_map<int, dnnl::memory> arguments = {{DNNL_ARG_SRC, memory(plan.source)},
                                                           {DNNL_ARG_WEIGHTS, memory(plan.weights)},
                                                           {DNNL_ARG_DST, memory(plan.result)}};
  return [plan, buffers, arguments, stream = dnnl::stream(engine)]() mutable {
    plan.primitive.execute(stream, arguments);
    stream.wait();
  };
}

}  // namespace bench
