#pragma once

// Small questions about ggml's tensors.

#include <ggml-impl.h>

#include <charconv>
#include <optional>
#include <span>
#include <string_view>

#include "job/plan.h"

namespace symfuse::llama {

/// The tensor itself, or what it is a view of.
inline const ggml_tensor& base_of(const ggml_tensor& tensor) {
  return tensor.view_src != nullptr ? *tensor.view_src : tensor;
}
const ggml_tensor& base_of(const ggml_tensor&& tensor) = delete;

inline Span span_of(const ggml_tensor& tensor) {
  return {reinterpret_cast<Address>(tensor.data), static_cast<int64_t>(ggml_nbytes(&tensor))};
}

inline Address address_of(const ggml_tensor& tensor) { return reinterpret_cast<Address>(tensor.data); }

inline std::optional<DType> float_type_of(const ggml_tensor& tensor) {
  if (tensor.type == GGML_TYPE_F16) return DType::kFloat16;
  if (tensor.type == GGML_TYPE_BF16) return DType::kBFloat16;
  return tensor.type == GGML_TYPE_F32 ? std::optional(DType::kFloat32) : std::nullopt;
}

/// Its type means something only if it has floats.
inline Array array_of(const ggml_tensor* tensor) {
  if (tensor == nullptr) return {};
  Array array{.data = address_of(*tensor), .type = float_type_of(*tensor).value_or(DType::kInt32)};
  for (int axis = 0; axis < GGML_MAX_DIMS; ++axis) {
    array.sizes[axis] = tensor->ne[axis];
    array.strides[axis] = static_cast<int64_t>(tensor->nb[axis]);
  }
  return array;
}

/// 7 for "blk.7.attn_q.weight", and 0 for a weight outside the layers.
inline int layer_of(const ggml_tensor& weight) {
  constexpr std::string_view kPrefix = "blk.";
  const std::string_view name = weight.name;
  std::uint16_t layer = 0;
  if (name.starts_with(kPrefix)) std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), layer);
  return layer;
}

/// Whether ggml would compute nothing for a node.
inline bool is_idle(const ggml_tensor& node) {
  return ggml_op_is_empty(node.op) || ggml_is_empty(&node) || (node.flags & GGML_TENSOR_FLAG_COMPUTE) == 0;
}

/// For an operation that not every version of ggml has.
inline bool has_op(const ggml_tensor& node, std::string_view name) { return ggml_op_name(node.op) == name; }

inline std::span<ggml_tensor* const> nodes_of(const ggml_cgraph& graph) {
  return {graph.nodes, static_cast<std::size_t>(graph.n_nodes)};
}

}  // namespace symfuse::llama
