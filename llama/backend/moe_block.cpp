#include "backend/moe_block.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backend/buffer.h"
#include "backend/resident.h"
#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

using Tensor = const ggml_tensor*;

bool is_unary(const ggml_tensor& node, ggml_unary_op op) {
  return node.op == GGML_OP_UNARY && ggml_get_unary_op(&node) == op;
}

bool is_relu(const ggml_tensor& node) { return is_unary(node, GGML_UNARY_OP_RELU); }

bool ends_a_sum(const ggml_tensor& node) {
  return (node.op == GGML_OP_ADD || node.op == GGML_OP_CONT) && follows_experts(node);
}

/// Returns the experts' factors if `node` repeats them for each token.
Tensor repeated_scales(const ggml_tensor& node) {
  if (node.op != GGML_OP_REPEAT || node.src[0]->op != GGML_OP_RESHAPE) return nullptr;
  const Tensor scales = node.src[0]->src[0];
  return std::string_view(scales->name).ends_with("_exps.scale") ? scales : nullptr;
}

bool is_rescaling(const ggml_tensor& node) {
  return node.op == GGML_OP_MUL && is_unary(*node.src[1], GGML_UNARY_OP_EXP);
}

/// Some models divide each row by a power of two before the down product, which keeps a GPU's halves from overflowing.
/// Returns the rows if `node` is a step from their magnitudes to that divisor.
Tensor measured_rows(const ggml_tensor& node) {
  constexpr ggml_op kSteps[] = {GGML_OP_UNARY, GGML_OP_POOL_1D, GGML_OP_SCALE, GGML_OP_LOG, GGML_OP_CLAMP};
  for (Tensor step = &node; std::ranges::count(kSteps, step->op) > 0; step = step->src[0]) {
    if (is_unary(*step, GGML_UNARY_OP_ABS)) return step->src[0];
  }
  return nullptr;
}

/// Reads a block backwards from its last node, and notes every node that it passes.
class Matcher {
 public:
  explicit Matcher(std::vector<Tensor>& members) : members_(members) { members_.clear(); }

  std::optional<MoeBlock> match(Tensor out) {
    block_.out = out;
    Tensor node = block_.results = below_sum(out);
    if (node != nullptr) node = below_weights(node);
    const Tensor middle = node != nullptr ? below_product(node, block_.layer.down, 2) : nullptr;
    if (middle == nullptr || !(match_gate(middle) || match_relu_squared(middle)) || !shapes_agree())
      return std::nullopt;
    return block_;
  }

 private:
  bool take(Tensor node, ggml_op op) {
    if (node->op != op || node->type != GGML_TYPE_F32) return false;
    if (std::ranges::count(members_, node) == 0) members_.push_back(node);
    return true;
  }

  /// Returns the tensor whose slots are added, from the first on.
  Tensor below_sum(Tensor node) {
    for (Tensor sum = node; sum->op == GGML_OP_ADD; sum = sum->src[0]) ++block_.slots;
    ++block_.slots;
    Tensor all = nullptr;
    const auto is_slot = [&](Tensor view, int64_t slot) {
      if (!take(view, GGML_OP_VIEW) || (all != nullptr && view->src[0] != all)) return false;
      all = view->src[0];
      return view->view_src == all && view->view_offs == slot * all->nb[1] && slot < all->ne[1] &&
             ggml_is_matrix(view) && view->ne[0] == all->ne[0] && view->ne[1] == all->ne[2] &&
             view->nb[1] == all->nb[2];
    };
    for (int64_t slot = block_.slots - 1; slot > 0; --slot, node = node->src[0]) {
      if (!take(node, GGML_OP_ADD) || !is_slot(node->src[1], slot)) return nullptr;
    }
    if (take(node, GGML_OP_CONT)) node = node->src[0];
    return is_slot(node, 0) ? all : nullptr;
  }

  /// Returns the results before the routing weights, where there are any.
  Tensor below_weights(Tensor node) {
    if (node->op != GGML_OP_MUL || picked_scales(*node->src[1]) != nullptr || is_rescaling(*node) ||
        !take(node, GGML_OP_MUL))
      return node;
    block_.weights = node->src[1];
    return node->src[0];
  }

  /// Returns the rows before they were divided by `divisor`, which is computed from them alone.
  Tensor below_division(Tensor rows, Tensor divisor) {
    if (!take(rows, GGML_OP_DIV) || rows->src[1] != divisor || divisor->ne[0] != 1) return nullptr;
    for (Tensor step = divisor; step != rows->src[0]; step = step->src[0]) {
      if (step->src[0] == nullptr || step->src[1] != nullptr || !take(step, step->op)) return nullptr;
    }
    return rows->src[0];
  }

  /// Takes a MUL by each slot's expert's factor.
  bool take_factors(Tensor node, std::span<const float>& factors) {
    const Tensor picked = node->src[1];
    const Tensor scales = picked_scales(*picked);
    if (!is_constant(*scales) || ggml_nelements(scales) != experts_ || picked->ne[0] != 1 ||
        picked->src[1] != block_.ids)
      return false;
    factors = {static_cast<const float*>(scales->data), static_cast<std::size_t>(experts_)};
    return take(node, GGML_OP_MUL) && take(picked, GGML_OP_GET_ROWS) && take(picked->src[0], GGML_OP_REPEAT);
  }

  /// Returns the rows that one stack multiplies to give `node`. `index` is 0 for the gate, 1 for up and 2 for down.
  Tensor below_product(Tensor node, Fuse::Projection& projection, int index) {
    const auto step_down_if = [&](bool condition) { return condition ? std::exchange(node, node->src[0]) : nullptr; };
    const Tensor result = node;
    step_down_if(take(node, GGML_OP_VIEW));
    const Tensor whole = node;
    const Tensor biased = step_down_if(take(node, GGML_OP_ADD_ID));
    const Tensor rescaled = step_down_if(is_rescaling(*node) && take(node, GGML_OP_MUL));
    const Tensor scaled = step_down_if(node->op == GGML_OP_MUL && picked_scales(*node->src[1]) != nullptr);
    const PackedTensor* const weights = take(node, GGML_OP_MUL_MAT_ID) ? packed(node->src[0]) : nullptr;
    if (weights == nullptr || weights->role == Role::kDense || weights->count == 0) return nullptr;
    if (block_.ids == nullptr) block_.ids = node->src[2];
    if (experts_ == 0) {
      experts_ = node->src[0]->ne[2];
      layer_ = layer_of(*node->src[0]);
    }
    if (node->src[2] != block_.ids || node->src[0]->ne[2] != experts_ || layer_of(*node->src[0]) != layer_)
      return nullptr;

    const int64_t outputs = whole->ne[0] / weights->count;
    const int64_t half = result->view_offs == 0 ? 0 : 1;
    if (half >= weights->count || result->view_offs != half * outputs * sizeof(float) || result->ne[0] != outputs ||
        !std::equal(result->ne + 1, result->ne + 4, whole->ne + 1) ||
        !std::equal(result->nb, result->nb + 3, whole->nb))
      return nullptr;
    if (std::ranges::count(block_.stacks, node->src[0]) == 0) block_.stacks.push_back(node->src[0]);
    projection = {weights->ids.at(half), biased != nullptr, scaled != nullptr};
    if (scaled != nullptr && !take_factors(scaled, block_.factors.at(index))) return nullptr;
    if (biased != nullptr) {
      const Tensor biases = biased->src[1];
      if (biased->src[2] != block_.ids || !is_constant(*biases) || biases->ne[1] != experts_) return nullptr;
      block_.biases.at(index) = {
          static_cast<const float*>(biases->data) + half * outputs, {experts_, outputs}, {biases->ne[0], 1}};
    }
    return rescaled != nullptr ? below_division(node->src[1], rescaled->src[1]) : node->src[1];
  }

  /// A weight of the model, in plain floats.
  static bool is_constant(const ggml_tensor& tensor) {
    return tensor.op == GGML_OP_NONE && tensor.buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
           tensor.type == GGML_TYPE_F32 && ggml_is_contiguous(&tensor);
  }

  bool match_gate(Tensor node) {
    if (!take(node, GGML_OP_GLU) || node->src[1] == nullptr) return false;
    // By name, since not every version of ggml has them all.
    constexpr std::pair<std::string_view, Activation> kGates[] = {
        {"SWIGLU", Activation::kSilu},    {"SWIGLU_CLAMP", Activation::kSilu}, {"SWIGLU_OAI", Activation::kGptOss},
        {"GEGLU", Activation::kGeluTanh}, {"GEGLU_ERF", Activation::kGelu},    {"REGLU", Activation::kRelu}};
    const std::string_view name = ggml_glu_op_name(ggml_get_glu_op(node));
    const auto* const gate = std::ranges::find(kGates, name, [](const auto& each) { return each.first; });
    if (gate == std::end(kGates)) return false;
    Fuse& layer = block_.layer;
    layer.activation = gate->second;
    if (name == "SWIGLU_OAI") layer.alpha = std::bit_cast<float>(node->op_params[2]);
    if (name.starts_with("SWIGLU_")) layer.limit = std::bit_cast<float>(node->op_params[3]);
    block_.x = below_product(node->src[1], layer.up, 1);
    return block_.x != nullptr && below_product(node->src[0], layer.gate.emplace(), 0) == block_.x;
  }

  bool match_relu_squared(Tensor node) {
    if (!take(node, GGML_OP_SQR) || !is_relu(*node->src[0]) || !take(node->src[0], GGML_OP_UNARY)) return false;
    block_.layer.activation = Activation::kReluSquared;
    block_.x = below_product(node->src[0]->src[0], block_.layer.up, 1);
    return block_.x != nullptr;
  }

  bool shapes_agree() const {
    const Tensor weights = block_.weights;
    return block_.x->type == GGML_TYPE_F32 && block_.x->ne[1] == 1 && block_.x->ne[0] == block_.out->ne[0] &&
           ggml_is_matrix(block_.out) && ggml_is_contiguous(block_.out) && block_.out->ne[1] == block_.ids->ne[1] &&
           (weights == nullptr ||
            (weights->type == GGML_TYPE_F32 && weights->ne[0] == 1 && weights->ne[1] == block_.ids->ne[0] &&
             weights->ne[2] == block_.ids->ne[1] && std::ranges::count(members_, weights) == 0));
  }

  std::vector<Tensor>& members_;
  MoeBlock block_;
  int64_t experts_ = 0;
  int layer_ = 0;  ///< It decides how the experts are sliced.
};

/// Whether `members` are all that `graph` computes from `first` to `last`, and only the last has users outside.
bool is_closed(const ggml_cgraph& graph, int first, int last, std::span<const Tensor> members) {
  std::size_t found = 0;
  for (int index = first; index <= last; ++index) {
    const Tensor node = graph.nodes[index];
    if (std::ranges::count(members, node) == 0) {
      if (!is_idle(*node)) return false;
      continue;
    }
    ++found;
    int64_t uses = 0;
    for (const Tensor member : members) uses += std::count(member->src, member->src + 3, node);
    if (index < last &&
        ((node->flags & GGML_TENSOR_FLAG_OUTPUT) != 0 || uses != ggml_node_get_use_count(&graph, index)))
      return false;
  }
  return found == members.size();
}

}  // namespace

const ggml_tensor* picked_scales(const ggml_tensor& node) {
  return node.op == GGML_OP_GET_ROWS ? repeated_scales(*node.src[0]) : nullptr;
}

bool follows_experts(const ggml_tensor& node) {
  const auto comes_from = [&](int source, std::initializer_list<ggml_op> ops) {
    return std::ranges::count(ops, node.src[source]->op) > 0 && follows_experts(*node.src[source]);
  };
  if (const Tensor rows = measured_rows(node)) return follows_experts(*rows);
  switch (node.op) {
    case GGML_OP_MUL_MAT_ID:
      return is_in_our_buffer(node.src[0]);
    case GGML_OP_ADD_ID:
      return comes_from(0, {GGML_OP_MUL_MAT_ID, GGML_OP_ADD_ID, GGML_OP_MUL});
    case GGML_OP_REPEAT:
      return repeated_scales(node) != nullptr;
    case GGML_OP_GET_ROWS:
      return picked_scales(node) != nullptr;
    case GGML_OP_MUL:
    case GGML_OP_VIEW:
      return comes_from(0, {GGML_OP_MUL_MAT_ID, GGML_OP_ADD_ID, GGML_OP_MUL});
    case GGML_OP_GLU:
      return comes_from(0, {GGML_OP_MUL_MAT_ID, GGML_OP_ADD_ID, GGML_OP_MUL, GGML_OP_VIEW});
    case GGML_OP_UNARY:
      return is_relu(node) && comes_from(0, {GGML_OP_MUL_MAT_ID, GGML_OP_ADD_ID, GGML_OP_MUL});
    case GGML_OP_SQR:
      return comes_from(0, {GGML_OP_UNARY});
    case GGML_OP_DIV:
      return comes_from(0, {GGML_OP_GLU, GGML_OP_SQR});
    case GGML_OP_CONT:
      return comes_from(0, {GGML_OP_VIEW});
    case GGML_OP_ADD:
      return comes_from(1, {GGML_OP_VIEW});
    default:
      return false;
  }
}

std::optional<MoeBlock> find_block(const ggml_cgraph& graph, int first) {
  int last = first;
  while (last < graph.n_nodes && !ends_a_sum(*graph.nodes[last])) ++last;
  if (last == graph.n_nodes) return std::nullopt;
  while (last + 1 < graph.n_nodes && ends_a_sum(*graph.nodes[last + 1]) &&
         graph.nodes[last + 1]->src[0] == graph.nodes[last])
    ++last;

  thread_local std::vector<Tensor> members;
  std::optional<MoeBlock> block = Matcher(members).match(graph.nodes[last]);
  if (!block || !is_closed(graph, first, last, members)) return std::nullopt;
  block->end = last + 1;
  return block;
}

}  // namespace symfuse::llama
