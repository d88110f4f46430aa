#include "onednn.h"

#include <dnnl.hpp>

namespace bench {
namespace {

using Desc = dnnl::memory::desc;
using Layout = dnnl::memory::format_tag;
using Type = dnnl::memory::data_type;

/// A primitive's plan, whose operation oneDNN 2 wants in an object of its own.
template <class Kind, class... Operation>
typename Kind::primitive_desc describe(const dnnl::engine& engine, const Operation&... operation) {
#if DNNL_VERSION_MAJOR >= 3
  return {engine, operation...};
#else
  return {{operation...}, engine};
#endif
}

Type type_of(symfuse::DType type) { return type == symfuse::DType::kBFloat16 ? Type::bf16 : Type::f32; }

struct Plan {
  dnnl::primitive primitive;
  Desc source;
  Desc weights;
  Desc result;
};

Plan make_plan(Primitive primitive, symfuse::DType type, int64_t m, int64_t k, int64_t n, const dnnl::engine& engine) {
  const bool int8 = type == symfuse::DType::kInt8;
  const Type a = int8 ? Type::u8 : type_of(type);
  const Type b = int8 ? Type::s8 : type_of(type);
  const Type c = int8 ? Type::s32 : Type::f32;
  if (primitive == Primitive::kMatmul) {
    const auto plan = describe<dnnl::matmul>(engine, Desc({m, k}, a, Layout::ab), Desc({k, n}, b, Layout::any),
                                             Desc({m, n}, c, Layout::ab));
    return {dnnl::matmul(plan), plan.src_desc(), plan.weights_desc(), plan.dst_desc()};
  }
  const dnnl::memory::dims strides{1, 1};
  const dnnl::memory::dims padding{0, 0};
  const auto plan = describe<dnnl::convolution_forward>(
      engine, dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct,
      Desc({1, k, 1, m}, a, Layout::nhwc), Desc({n, k, 1, 1}, b, Layout::any), Desc({1, n, 1, m}, c, Layout::nhwc),
      strides, padding, padding);
  return {dnnl::convolution_forward(plan), plan.src_desc(), plan.weights_desc(), plan.dst_desc()};
}

std::function<void()> executor(const dnnl::primitive& primitive, const dnnl::engine& engine,
                               const std::unordered_map<int, dnnl::memory>& arguments) {
  return [primitive, arguments, stream = dnnl::stream(engine)]() mutable {
    primitive.execute(stream, arguments);
    stream.wait();
  };
}

}  // namespace

void configure_onednn(const symfuse::Team& world) {
  configure_openmp(world);
  if (world.isa() == "avx2") dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx2);
  if (world.isa() == "avx512") dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx512_core_vnni);
  if (world.isa() == "avxvnni") dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx2_vnni);
  if (world.isa() == "avx512bf16") dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx512_core_bf16);
  if (world.isa() == "amx") dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx512_core_amx);
  if (world.isa() == "portable") dnnl_set_max_cpu_isa(dnnl_cpu_isa_sse41);
}

void onednn_sgemm(float* c, const float* a, const float* b, int64_t rows, int64_t depth, int64_t columns) {
  dnnl::error::wrap_c_api(dnnl_sgemm('N', 'N', rows, columns, depth, 1, a, depth, b, columns, 0, c, columns),
                          "sgemm failed");
}

std::function<void()> onednn_matmul(const symfuse::TensorView& c, const symfuse::TensorView& a,
                                    const symfuse::TensorView& b) {
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const auto memory = [&](const symfuse::TensorView& view) {
    return dnnl::memory({{view.size(0), view.size(1)}, type_of(view.dtype()), Layout::ab}, engine, view.data());
  };
  const auto plan = describe<dnnl::matmul>(engine, memory(a).get_desc(), memory(b).get_desc(), memory(c).get_desc());
  return executor(dnnl::matmul(plan), engine,
                  {{DNNL_ARG_SRC, memory(a)}, {DNNL_ARG_WEIGHTS, memory(b)}, {DNNL_ARG_DST, memory(c)}});
}

std::function<void()> onednn_gemm(Primitive primitive, symfuse::DType type, int64_t rows, int64_t depth,
                                  int64_t columns) {
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const Plan plan = make_plan(primitive, type, rows, depth, columns, engine);
  std::vector<Buffer> buffers;
  const auto memory = [&](const Desc& desc) {
    buffers.push_back(Buffer::random(type, static_cast<int64_t>(desc.get_size()) / size_of(type), buffers.size()));
    return dnnl::memory(desc, engine, buffers.back().data());
  };
  const std::function<void()> run = executor(plan.primitive, engine,
                                             {{DNNL_ARG_SRC, memory(plan.source)},
                                              {DNNL_ARG_WEIGHTS, memory(plan.weights)},
                                              {DNNL_ARG_DST, memory(plan.result)}});
  return [run, buffers] { run(); };
}

}  // namespace bench
