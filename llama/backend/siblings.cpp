#include "backend/siblings.h"

#include <ggml-impl.h>

#include <algorithm>
#include <span>

#include "backend/resident.h"

namespace symfuse::llama {
namespace {

bool is_dense_product(const ggml_tensor& node) { return role_in_product(node) == Role::kDense; }

bool projects_for_attention(const ggml_tensor& node) {
  const std::string_view name = node.src[0]->name;
  return name.ends_with(".attn_q.weight") || name.ends_with(".attn_k.weight") || name.ends_with(".attn_v.weight");
}

/// A step that writes to the rows in place would have to stay between their readers.
bool writes_in_place(const ggml_tensor& node) { return node.view_src != nullptr && !ggml_op_is_empty(node.op); }

}  // namespace

const ggml_tensor* sibling_before(const ggml_tensor& node) {
  constexpr ggml_op kSteps[] = {GGML_OP_RESHAPE, GGML_OP_ADD, GGML_OP_RMS_NORM, GGML_OP_MUL, GGML_OP_ROPE};
  if (node.type != GGML_TYPE_F32 || std::ranges::count(kSteps, node.op) == 0) return nullptr;
  const ggml_tensor* source = node.src[0];
  for (std::size_t step = 1; step < std::size(kSteps) && std::ranges::count(kSteps, source->op) > 0; ++step)
    source = source->src[0];
  return is_dense_product(*source) && projects_for_attention(*source) ? source : nullptr;
}

void bring_siblings_together(ggml_cgraph& graph) {
  const std::span nodes(graph.nodes, graph.n_nodes);
  for (auto last = nodes.begin(); last != nodes.end(); ++last) {
    if (!is_dense_product(**last)) continue;
    for (auto next = last + 1; next != nodes.end() && !writes_in_place(**next); ++next) {
      if (is_dense_product(**next) && (*next)->src[1] == (*last)->src[1]) std::rotate(++last, next, next + 1);
    }
  }
}

}  // namespace symfuse::llama
