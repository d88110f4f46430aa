#include "ggml_attention.h"

#include <cmath>
#include <cstring>

namespace bench {
namespace {

struct Graphs {
  ggml_context_ptr descriptions;
  ggml_backend_buffer_ptr memory;
  std::vector<ggml_cgraph*> by_layer;
  std::size_t next = 0;
};

}  // namespace

GgmlAttention::GgmlAttention(const symfuse::Team& world, const AttentionShape& shape, symfuse::KvType type,
                             int64_t context, const ColdCaches& caches)
    : shape_(shape),
      context_(context),
      q_(caches.q()),
      cpu_(world.threads()),
      descriptions_(new_context(2 * shape.layers(type, context))),
      layers_(shape.layers(type, context)) {
  const auto new_array = [&](int64_t size) {
    return ggml_new_tensor_3d(descriptions_.get(), type_named(std::string(name_of(type))), size, shape.kv_heads,
                              context);
  };
  for (auto& layer : layers_)
    layer = {new_array(shape.key_size), shape.is_latent() ? nullptr : new_array(shape.value_size)};
  memory_.reset(ggml_backend_alloc_ctx_tensors(descriptions_.get(), cpu_.get()));
  use_huge_pages(memory_.get());
  const auto bytes = [&](const ggml_tensor* array) {
    if (array == nullptr) return symfuse::TensorView();
    return symfuse::TensorView(array->data, symfuse::DType::kUInt8,
                               {context, shape.kv_heads, static_cast<int64_t>(array->nb[1])});
  };
  for (const auto& [k, v] : layers_) caches.first().read(bytes(k), bytes(v), symfuse::RowRange{0, context});
}

std::function<std::span<const float>()> GgmlAttention::plan(int64_t queries, int64_t group) const {
  const auto graphs =
      std::make_shared<Graphs>(Graphs{new_context(8 * std::ssize(layers_), std::ssize(layers_)), {}, {}});
  ggml_context* const c = graphs->descriptions.get();
  const int64_t size = shape_.key_size;
  ggml_tensor* const q = ggml_new_tensor_3d(c, GGML_TYPE_F32, size, group * shape_.kv_heads, queries);
  ggml_tensor* const mask = ggml_new_tensor_2d(c, GGML_TYPE_F16, context_, queries);
  ggml_tensor* const out = ggml_new_tensor_3d(c, GGML_TYPE_F32, shape_.value_size, q->ne[1], queries);
  graphs->memory.reset(ggml_backend_alloc_ctx_tensors(c, cpu_.get()));
  use_huge_pages(graphs->memory.get());
  for (int64_t run = 0; run < queries * shape_.kv_heads; ++run)
    std::memcpy(static_cast<float*>(q->data) + run * group * size, q_ + run * shape_.heads / shape_.kv_heads * size,
                4 * group * size);
  for (int64_t i = 0; i < queries * context_; ++i)
    static_cast<ggml_fp16_t*>(mask->data)[i] =
        ggml_fp32_to_fp16(i % context_ <= context_ - queries + i / context_ ? 0 : -INFINITY);

  const auto by_head = [&](ggml_tensor* array) { return ggml_permute(c, array, 0, 2, 1, 3); };
  for (const auto& [k, v] : layers_) {
    ggml_tensor* const values =
        v != nullptr ? v : ggml_view_3d(c, k, shape_.value_size, 1, context_, k->nb[1], k->nb[2], 0);
    ggml_tensor* const node = ggml_flash_attn_ext(c, by_head(q), by_head(k), by_head(values), mask,
                                                  1 / std::sqrt(static_cast<float>(size)), 0, 0);
    ggml_prec_set_acc(node, GGML_PREC_F32);
    node->data = out->data;
    ggml_build_forward_expand(graphs->by_layer.emplace_back(ggml_new_graph_custom(c, 16, false)), node);
  }
  return [this, graphs, out] {
    cpu_.compute(graphs->by_layer[graphs->next++ % graphs->by_layer.size()]);
    return std::span(static_cast<const float*>(out->data), ggml_nelements(out));
  };
}

}  // namespace bench
