#include "backend/runner.h"

#include <ggml-impl.h>

#include <algorithm>
#include <cstring>

#include <fmt/core.h>

#include "backend/buffer.h"
#include "job/leader.h"

namespace symfuse::llama {
namespace {

template <class T>
T element(const ggml_tensor& tensor, int64_t i0, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
  const auto* const nb = tensor.nb;
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(tensor.data) + i0 * nb[0] + i1 * nb[1] + i2 * nb[2] + i3 * nb[3],
              sizeof value);
  return value;
}

TensorView output_of(const ggml_tensor& node) {
  return {static_cast<float*>(node.data), {ggml_nrows(&node), node.ne[0]}};
}

/// The bytes from each row to the next, if that is the same for all.
std::optional<std::size_t> row_step(const ggml_tensor& tensor) {
  std::optional<std::size_t> step;
  for (int64_t axis = 1, rows = 1; axis < GGML_MAX_DIMS; rows *= tensor.ne[axis++]) {
    if (tensor.ne[axis] == 1) continue;
    if (step && tensor.nb[axis] != *step * rows) return std::nullopt;
    step = step.value_or(tensor.nb[axis]);
  }
  return step.value_or(tensor.ne[0] * sizeof(float));
}

bool overlap(const ggml_tensor& one, const ggml_tensor& other) {
  const auto begin = [](const ggml_tensor& tensor) { return reinterpret_cast<std::uintptr_t>(tensor.data); };
  return begin(one) < begin(other) + ggml_nbytes(&other) && begin(other) < begin(one) + ggml_nbytes(&one);
}

/// The packed weights of a node that is a product of this kind, or null.
const PackedTensor* weights_of(const ggml_tensor& node, ggml_op product) {
  const PackedTensor* const weights = node.op == product ? packed(node.src[0]) : nullptr;
  if (weights == nullptr || (weights->role == Role::kDense) != (product == GGML_OP_MUL_MAT)) return nullptr;
  if (weights->count == 0) throw std::runtime_error(fmt::format("{} has not been loaded", node.src[0]->name));
  return weights;
}

void check_reads_nothing_packed(const ggml_tensor& node) {
  for (const ggml_tensor* source : node.src) {
    if (source != nullptr && source->view_src != nullptr) source = source->view_src;
    if (source == nullptr || packed(source) == nullptr) continue;
    end_program(fmt::format("this model applies {} to {}, which is packed unless SYMFUSE_LLAMA_SKIP lists it",
                            ggml_op_desc(&node), source->name));
  }
}

}  // namespace

ggml_status Runner::run(const ggml_cgraph& graph) {
  ggml_status status = GGML_STATUS_SUCCESS;
  for (int index = 0; index < graph.n_nodes && status == GGML_STATUS_SUCCESS;) {
    const ggml_tensor& node = *graph.nodes[index];
    if (is_idle(node)) {
      ++index;
    } else if (weights_of(node, GGML_OP_MUL_MAT) != nullptr) {
      index = multiply_dense(graph, index);
    } else if (weights_of(node, GGML_OP_MUL_MAT_ID) != nullptr) {
      index = multiply_experts(graph, index);
    } else {
      index = hand_to_ggml(graph, index, status);
    }
  }
  return status;
}

/// Products that follow each other and take the same rows, as gate and up do, are one call.
int Runner::multiply_dense(const ggml_cgraph& graph, int first) {
  const ggml_tensor* const x = graph.nodes[first]->src[1];
  std::array<WeightId, Multiply::kMost> ids{};
  std::array<TensorView, Multiply::kMost> outs;
  std::size_t count = 0;
  int index = first;
  for (; index < graph.n_nodes && count < ids.size(); ++index) {
    const ggml_tensor& node = *graph.nodes[index];
    if (is_idle(node)) continue;
    const PackedTensor* const weights = weights_of(node, GGML_OP_MUL_MAT);
    if (weights == nullptr || node.src[1] != x) break;
    ids[count] = weights->ids[0];
    outs[count++] = output_of(node);
  }
  Leader::Turn(threads_)->multiply({ids.data(), count}, {outs.data(), count}, rows_of(*x));
  return index;
}

int Runner::multiply_experts(const ggml_cgraph& graph, int first) {
  if (const std::optional<MoeBlock> block = find_block(graph, first)) {
    run_block(*block);
    return block->end;
  }
  multiply_routed(*graph.nodes[first]);
  return first + 1;
}

/// ggml expects the inputs to have been read before the output is written, and may give both the same memory.
void Runner::run_block(const MoeBlock& block) {
  const int64_t tokens = block.ids->ne[1];
  const ConstTensorView ids = copy_ids(*block.ids, block.slots);
  weights_.assign(tokens * block.slots, 1);
  for (int64_t i = 0; i < std::ssize(weights_); ++i) {
    if (block.weights != nullptr) weights_[i] = element<float>(*block.weights, 0, i % block.slots, i / block.slots);
    if (block.scales != nullptr && ids_[i] >= 0 && ids_[i] < block.scales->ne[0])  // The layer reports any other id.
      weights_[i] *= element<float>(*block.scales, ids_[i], 0);
  }
  const bool in_place = block.x->data == block.out->data && ggml_is_contiguous(block.x);
  const ConstTensorView x = overlap(*block.x, *block.out) && !in_place ? copy_rows(*block.x) : rows_of(*block.x);
  const Routed call{output_of(*block.out), x, ids, {weights_.data(), {tokens, block.slots}}};
  Leader::Turn(threads_)->forward(block.layer, block.biases, call);
}

void Runner::multiply_routed(const ggml_tensor& node) {
  const PackedTensor& weights = *packed(node.src[0]);
  const ggml_tensor& x = *node.src[1];
  const ggml_tensor& ids = *node.src[2];
  const int64_t outputs = node.ne[0] / weights.count;
  Routed call{{}, rows_of(x, true), copy_ids(ids, ids.ne[0]), {}};
  for (int i = 0; i < weights.count; ++i) {
    call.out = {static_cast<float*>(node.data) + i * outputs, {ggml_nrows(&node), outputs}, {node.ne[0], 1}};
    Leader::Turn(threads_)->multiply({weights.ids.at(i), ids.ne[1], ids.ne[0], x.ne[1]}, call);
  }
}

int Runner::hand_to_ggml(const ggml_cgraph& graph, int first, ggml_status& status) {
  int end = first;
  for (; end < graph.n_nodes; ++end) {
    const ggml_tensor& node = *graph.nodes[end];
    if (is_idle(node)) continue;
    if (weights_of(node, GGML_OP_MUL_MAT) != nullptr || weights_of(node, GGML_OP_MUL_MAT_ID) != nullptr) break;
    check_reads_nothing_packed(node);
  }
  if (!cpu_) cpu_.reset(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  if (!cpu_) throw std::runtime_error("ggml's CPU back end is not loaded");
  void* const set_threads = ggml_backend_reg_get_proc_address(cpu_->device->reg, "ggml_backend_set_n_threads");
  if (threads_ > 0) reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(cpu_.get(), threads_);
  ggml_cgraph part = graph;
  part.nodes += first;
  part.n_nodes = end - first;
  part.uid = 0;
  status = ggml_backend_graph_compute(cpu_.get(), &part);
  return end;
}

ConstTensorView Runner::rows_of(const ggml_tensor& tensor, bool tight) {
  const std::optional<std::size_t> step = row_step(tensor);
  if (tensor.type != GGML_TYPE_F32 || tensor.nb[0] != sizeof(float) || !step || (tight && !ggml_is_contiguous(&tensor)))
    return copy_rows(tensor);
  const auto stride = static_cast<int64_t>(*step / sizeof(float));
  return {static_cast<const float*>(tensor.data), {ggml_nrows(&tensor), tensor.ne[0]}, {stride, 1}};
}

ConstTensorView Runner::copy_rows(const ggml_tensor& tensor) {
  if (tensor.type != GGML_TYPE_F32 && tensor.type != GGML_TYPE_F16 && tensor.type != GGML_TYPE_BF16)
    throw std::runtime_error(fmt::format("{} is {}, expected floats", tensor.name, ggml_type_name(tensor.type)));
  rows_.resize(ggml_nelements(&tensor));
  for (int64_t row = 0, rows = ggml_nrows(&tensor); row < rows; ++row) {
    const int64_t i1 = row % tensor.ne[1];
    const int64_t i2 = row / tensor.ne[1] % tensor.ne[2];
    const int64_t i3 = row / tensor.ne[1] / tensor.ne[2];
    for (int64_t i0 = 0; i0 < tensor.ne[0]; ++i0) {
      rows_[row * tensor.ne[0] + i0] = tensor.type == GGML_TYPE_F32 ? element<float>(tensor, i0, i1, i2, i3)
                                       : tensor.type == GGML_TYPE_F16
                                           ? ggml_fp16_to_fp32(element<ggml_fp16_t>(tensor, i0, i1, i2, i3))
                                           : ggml_bf16_to_fp32(element<ggml_bf16_t>(tensor, i0, i1, i2, i3));
    }
  }
  return {rows_.data(), {ggml_nrows(&tensor), tensor.ne[0]}};
}

ConstTensorView Runner::copy_ids(const ggml_tensor& ids, int64_t slots) {
  ids_.resize(ids.ne[1] * slots);
  for (int64_t i = 0; i < std::ssize(ids_); ++i) ids_[i] = element<std::int32_t>(ids, i % slots, i / slots);
  return {ids_.data(), {ids.ne[1], slots}};
}

}  // namespace symfuse::llama
