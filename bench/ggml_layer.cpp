#include "ggml_layer.h"

#include <ggml-cpu.h>

#include "ggml_support.h"

namespace bench {
namespace {

void fill(ggml_tensor* tensor, const symfuse::ConstTensorView& values) {
  ggml_backend_tensor_set(tensor, values.data(), 0, ggml_nbytes(tensor));
}

/// Plain memory, then the kinds that repack what is written to them.
std::vector<ggml_backend_buffer_type_t> buffer_types() {
  ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
  const auto extra_types = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts"));
  std::vector types = {ggml_backend_cpu_buffer_type()};
  for (auto* type = extra_types(ggml_backend_reg_dev_get(cpu, 0)); *type != nullptr; ++type) types.push_back(*type);
  return types;
}

/// One batch's inputs, and the nodes that compute its output.
struct Graph {
  ggml_context_ptr context = new_context();
  ggml_backend_buffer_ptr inputs;
  ggml_gallocr_ptr intermediates{ggml_gallocr_new(ggml_backend_cpu_buffer_type())};
  ggml_cgraph* nodes = ggml_new_graph(context.get());
  ggml_tensor* x = nullptr;
  ggml_tensor* expert_ids = nullptr;
  ggml_tensor* expert_weights = nullptr;
  ggml_tensor* out = nullptr;
};

}  // namespace

struct GgmlLayer::Impl {
  Impl(int threads, const MoeShape& shape, ggml_type type, ggml_backend_buffer_type_t buffer_type)
      : shape(shape),
        name(buffer_type == ggml_backend_cpu_buffer_type() ? "ggml (plain)" : "ggml (repacked)"),
        backend(threads) {
    gate_up = ggml_new_tensor_3d(context.get(), type, shape.hidden, 2 * shape.intermediate, shape.experts);
    down = ggml_new_tensor_3d(context.get(), type, shape.intermediate, shape.hidden, shape.experts);
    weights.reset(ggml_backend_alloc_ctx_tensors_from_buft(context.get(), buffer_type));
    use_huge_pages(weights.get());
    ggml_backend_buffer_set_usage(weights.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  }

  std::shared_ptr<Graph> build(int64_t tokens) const {
    auto graph = std::make_shared<Graph>();
    ggml_context* const c = graph->context.get();
    graph->x = ggml_new_tensor_3d(c, GGML_TYPE_F32, shape.hidden, 1, tokens);
    graph->expert_ids = ggml_new_tensor_2d(c, GGML_TYPE_I32, shape.slots, tokens);
    graph->expert_weights = ggml_new_tensor_3d(c, GGML_TYPE_F32, 1, shape.slots, tokens);
    graph->inputs.reset(ggml_backend_alloc_ctx_tensors(c, backend.get()));
    use_huge_pages(graph->inputs.get());

    // Gate and up are joined, which llama.cpp allows. Apart they take the same time.
    ggml_tensor* const gated = ggml_swiglu(c, ggml_mul_mat_id(c, gate_up, graph->x, graph->expert_ids));
    ggml_tensor* const rows = ggml_mul(c, ggml_mul_mat_id(c, down, gated, graph->expert_ids), graph->expert_weights);
    std::vector<ggml_tensor*> parts(shape.slots);
    for (int64_t slot = 0; slot < shape.slots; ++slot) {
      parts[slot] = ggml_view_2d(c, rows, shape.hidden, tokens, rows->nb[2], slot * rows->nb[1]);
      ggml_build_forward_expand(graph->nodes, parts[slot]);  // Views first, as in llama.cpp: the sums are adjacent.
    }
    graph->out = parts[0];
    for (int64_t slot = 1; slot < shape.slots; ++slot) graph->out = ggml_add(c, graph->out, parts[slot]);
    ggml_set_output(graph->out);
    ggml_build_forward_expand(graph->nodes, graph->out);
    return graph;
  }

  bool has_kernels() const {
    const std::shared_ptr<Graph> graph = build(1);
    for (int i = 0; i < ggml_graph_n_nodes(graph->nodes); ++i) {
      if (!ggml_backend_supports_op(backend.get(), ggml_graph_node(graph->nodes, i))) return false;
    }
    return true;
  }

  MoeShape shape;
  std::string name;
  GgmlCpu backend;
  ggml_context_ptr context = new_context();
  ggml_backend_buffer_ptr weights;
  ggml_tensor* gate_up;
  ggml_tensor* down;
};

std::vector<std::uint8_t> quantize_with_ggml(const std::string& format, std::span<const float> values) {
  const ggml_type type = type_named(format);
  std::vector<std::uint8_t> blocks(ggml_row_size(type, std::ssize(values)));
  const std::vector<float> importance(ggml_quantize_requires_imatrix(type) ? values.size() : 0, 1);
  ggml_quantize_chunk(type, values.data(), blocks.data(), 0, 1, std::ssize(values),
                      importance.empty() ? nullptr : importance.data());
  return blocks;
}

std::vector<GgmlLayer> GgmlLayer::all_ways(const symfuse::Team& world, const MoeShape& shape, const Experts& experts) {
  const ggml_type type = type_named(experts.weights.down.format);
  std::vector<GgmlLayer> ways;
  for (ggml_backend_buffer_type_t buffer_type : buffer_types()) {
    const auto impl = std::make_shared<const Impl>(world.threads(), shape, type, buffer_type);
    if (!impl->has_kernels()) continue;
    fill(impl->gate_up, experts.weights.gate_up.data);
    fill(impl->down, experts.weights.down.data);
    ways.push_back(GgmlLayer(impl));
  }
  return ways;
}

const std::string& GgmlLayer::name() const { return impl_->name; }

std::function<std::span<const float>(const Batch&)> GgmlLayer::plan(const Batch& batch) const {
  const std::shared_ptr<Graph> graph = impl_->build(batch.x().size(0));
  if (!ggml_gallocr_alloc_graph(graph->intermediates.get(), graph->nodes)) throw std::bad_alloc();
  use_huge_pages(graph->out->buffer);
  fill(graph->x, batch.x());
  fill(graph->expert_weights, batch.expert_weights());
  return [impl = impl_, graph](const Batch& routed) {
    fill(graph->expert_ids, routed.expert_ids());
    impl->backend.compute(graph->nodes);
    return std::span(static_cast<const float*>(graph->out->data), ggml_nelements(graph->out));
  };
}

}  // namespace bench
