#include "backend/claims.h"

#include <algorithm>

#include "backend/gpu/sharer.h"
#include "backend/moe_block.h"
#include "backend/resident.h"
#include "backend/siblings.h"
#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

/// The loader puts a weight into an empty buffer of ours, and asks about an operation that is in no graph.
const ggml_tensor* offered_weight(const ggml_tensor& node) {
  const auto is_offered = [](const ggml_tensor* source) {
    return is_in_our_buffer(source) && source->view_src == nullptr && source->buffer->size == 0 &&
           source->buffer->usage == GGML_BACKEND_BUFFER_USAGE_ANY;
  };
  const auto* const weight = std::ranges::find_if(node.src, is_offered);
  return weight != std::end(node.src) && (node.flags & GGML_TENSOR_FLAG_COMPUTE) == 0 ? *weight : nullptr;
}

/// Whether llama.cpp has given it a place of its own on another device.
bool lives_elsewhere(const ggml_tensor* tensor) {
  const ggml_backend_buffer* const buffer = tensor != nullptr ? base_of(*tensor).buffer : nullptr;
  return buffer != nullptr && buffer->usage != GGML_BACKEND_BUFFER_USAGE_COMPUTE && !is_on_layers_device(tensor);
}

/// What ggml's kernels can do, on tensors that are ours. Two kinds of nodes stay with their layer although a tensor of
/// theirs does not: those of a MoE block, which saves two splits, and attention, which llama.cpp would turn off.
bool layers_claim(const ggml_tensor& node) {
  if (follows_experts(node)) return true;
  const bool is_attention = node.op == GGML_OP_FLASH_ATTN_EXT || has_op(node, "LIGHTNING_INDEXER");
  if (lives_elsewhere(&node) || (!is_attention && std::ranges::any_of(node.src, lives_elsewhere))) return false;
  const bool is_our_product =
      node.op == GGML_OP_MUL_MAT && is_in_our_buffer(node.src[0]) && packed(node.src[0]) != nullptr;
  return is_our_product || ggml_backend_dev_supports_op(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), &node);
}

/// No other back end can read our buffers. And a MoE block must arrive in one piece, as must q, k and v.
bool weights_claim(const ggml_tensor& node, const Sharer* sharer) {
  const auto is_own = [](const ggml_tensor* tensor) {
    return is_in_our_buffer(tensor) && !is_on_layers_device(tensor);
  };
  const ggml_tensor* const sibling = sibling_before(node);
  if (sharer != nullptr && sharer->hands_over(sibling != nullptr ? *sibling : node)) return false;
  return is_own(&node) || std::ranges::any_of(node.src, is_own) || follows_experts(node) || sibling != nullptr;
}

}  // namespace

bool claims(Face face, const ggml_tensor& node, const Sharer* sharer) {
  if (const ggml_tensor* const weight = offered_weight(node)) return offers().consider(*weight, node.op, face);
  return face == Face::kLayers ? layers_claim(node) : weights_claim(node, sharer);
}

}  // namespace symfuse::llama
