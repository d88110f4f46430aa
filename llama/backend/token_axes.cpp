#include "backend/token_axes.h"

#include <algorithm>

#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

/// Each row of the result comes from the same row of each source, or from its only one.
bool is_row_wise(const ggml_tensor& node, int axis) {
  constexpr ggml_op kAlways[] = {GGML_OP_ADD,   GGML_OP_SUB,     GGML_OP_MUL,      GGML_OP_DIV,     GGML_OP_SQR,
                                 GGML_OP_SQRT,  GGML_OP_LOG,     GGML_OP_SCALE,    GGML_OP_CLAMP,   GGML_OP_UNARY,
                                 GGML_OP_GLU,   GGML_OP_NORM,    GGML_OP_RMS_NORM, GGML_OP_L2_NORM, GGML_OP_SUM_ROWS,
                                 GGML_OP_TOP_K, GGML_OP_ARGSORT, GGML_OP_REPEAT,   GGML_OP_FILL};
  if (node.op == GGML_OP_CONCAT) return node.op_params[0] != axis;
  if (node.op == GGML_OP_SOFT_MAX) return node.src[1] == nullptr && node.src[2] == nullptr;
  if (node.op == GGML_OP_MUL_MAT) return axis >= 2;  // Whole matrices then take the place of rows.
  return std::ranges::count(kAlways, node.op) > 0;
}

}  // namespace

int outer_axis(const ggml_tensor& tensor, std::int64_t tokens) {
  const int axis = ggml_n_dims(&tensor) - 1;
  return axis > 0 && tensor.ne[axis] % tokens == 0 ? axis : kNoAxis;
}

bool keeps_tokens_apart(const ggml_tensor& view, int axis, std::int64_t tokens) {
  if (axis == kNoAxis) return false;
  ggml_tensor part = view;
  part.ne[axis] /= tokens;
  const std::size_t step = part.ne[axis] * part.nb[axis];
  return step * tokens == ggml_nbytes(&base_of(view)) && view.view_offs + ggml_nbytes(&part) <= step;
}

std::optional<TokenAxes> token_axes_of(const ggml_tensor& node, std::int64_t tokens) {
  const int axis = outer_axis(node, tokens);
  if (!keeps_tokens_apart(node, axis, tokens)) return std::nullopt;
  TokenAxes axes{axis, {}};
  axes.sources.fill(kNoAxis);
  const auto with = [&](std::initializer_list<int> sources) {
    std::ranges::copy(sources, axes.sources.begin());
    return axes;
  };

  if (is_row_wise(node, axis)) {
    for (int i = 0; i < GGML_MAX_SRC && node.src[i] != nullptr; ++i) {
      if (node.src[i]->ne[axis] == 1) continue;
      if (node.src[i]->ne[axis] != node.ne[axis]) return std::nullopt;
      axes.sources[i] = axis;
    }
    return axes;
  }
  if (node.op == GGML_OP_CONT && outer_axis(*node.src[0], tokens) != kNoAxis)
    return with({outer_axis(*node.src[0], tokens)});
  if (node.op == GGML_OP_MUL_MAT) return with({kNoAxis, 1});
  // With several positions for each token, the kernel finds them by the number of tokens.
  if (node.op == GGML_OP_ROPE && axis == 2 && node.src[1]->ne[0] == node.ne[2]) return with({2, 0});
  if (node.op == GGML_OP_GET_ROWS && axis <= 2) return with({axis == 2 ? 2 : kNoAxis, axis - 1});
  if (node.op == GGML_OP_ADD_ID && axis == 2) return with({2, kNoAxis, 1});
  if (node.op == GGML_OP_SSM_CONV && axis == 1 && node.ne[1] == tokens) {
    axes.starts_with_window = true;
    return with({0});
  }
  if (has_op(node, "LIGHTNING_INDEXER") && axis == 1) return with({2, kNoAxis, 1, 1});
  return std::nullopt;
}

}  // namespace symfuse::llama
