#include "backend/plan_builder.h"

#include <ggml-backend-impl.h>

#include <algorithm>

#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

/// A node that reads and writes less than this is over before other threads have joined it.
constexpr std::size_t kBytesWorthThreads = 128 << 10;

}  // namespace

bool PlanBuilder::is_split(const ggml_tensor* tensor) const {
  const auto found = tensor != nullptr ? holders_.find(&base_of(*tensor)) : holders_.end();
  return found != holders_.end() && found->second == Holder::kSplit;
}

void PlanBuilder::bring(Holder holder, std::span<const Read> reads) {
  for (const auto [tensor, axis] : reads) {
    if (tensor == nullptr || is_alone_) continue;
    if (Resident* const resident = Resident::of(tensor)) whole_.insert(resident);
    const bool has_it = is_split(tensor) ? holder == Holder::kSplit && keeps_tokens_apart(*tensor, axis, tokens())
                                         : holder == Holder::kLeader;
    if (!has_it) bring_to_all(base_of(*tensor));
  }
}

void PlanBuilder::bring_to_all(const ggml_tensor& base) {
  const auto [found, is_untouched] = holders_.try_emplace(&base, Holder::kLeader);
  const Holder from = std::exchange(found->second, Holder::kAll);
  if (from == Holder::kAll) return;
  give_workers_memory(base);
  if (ggml_is_empty(&base)) return;
  if (!is_untouched) {
    add(Spread{span_of(base), from});
  } else if (Resident::of(&base) == nullptr) {
    plan_.inputs.push_back(span_of(base));
  }
}

/// Tensors in a buffer for results take turns in the same memory, so a worker has a mirror of all of that.
void PlanBuilder::give_workers_memory(const ggml_tensor& base) {
  if (Resident* const resident = Resident::of(&base)) {
    mirrored_.insert(resident);
    return;
  }
  Span span = span_of(base);
  if (base.buffer->usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE) {
    span = {reinterpret_cast<Address>(ggml_backend_buffer_get_base(base.buffer)),
            static_cast<int64_t>(base.buffer->size)};
  }
  if (span.bytes > 0 && std::ranges::count(plan_.scratch, span) == 0) plan_.scratch.push_back(span);
}

void PlanBuilder::note_result(const ggml_tensor& tensor, Holder holder) {
  if (is_alone_) return;
  holders_.insert_or_assign(&base_of(tensor), holder);
  if (holder != Holder::kLeader) give_workers_memory(base_of(tensor));
}

Compute& PlanBuilder::compute_step(bool on_leader) {
  auto* const last = plan_.steps.empty() ? nullptr : std::get_if<Compute>(&plan_.steps.back());
  if (last != nullptr && last->on_leader == on_leader) return *last;
  add(Compute{static_cast<std::int32_t>(plan_.nodes.size()), 0, on_leader, false});
  return std::get<Compute>(plan_.steps.back());
}

void PlanBuilder::add_node(const ggml_tensor& node, Holder holder, const TokenAxes* axes,
                           const ggml_tensor* lone_source) {
  // The result comes first. If it is a view, the node keeps the rest of what lies under it.
  std::array<Read, 1 + GGML_MAX_SRC> operands{{{&node, axes != nullptr ? axes->result : kNoAxis}}};
  int sources = 0;
  for (int i = 0; i < GGML_MAX_SRC; ++i) {
    operands[1 + i] = {node.src[i], axes != nullptr ? axes->sources[i] : kNoAxis};
    if (node.src[i] != nullptr) sources = i + 1;
  }
  if (axes != nullptr && axes->starts_with_window) bring(Holder::kAll, {{node.src[0]}});
  for (const Read& read : operands) {
    if (read.tensor != &node || node.view_src != nullptr) bring(holder, {read});
  }

  Compute& step = compute_step(holder == Holder::kLeader);
  Node described{node.op, {}, static_cast<std::int32_t>(plan_.operands.size()), sources};
  std::ranges::copy(node.op_params, described.parameters.begin());
  const bool follows = step.nodes > 0 && lone_source == last_node_;
  std::size_t bytes = 0;
  for (int i = 0; i <= sources; ++i) {
    const auto [tensor, axis] = operands[i];
    plan_.operands.push_back({array_of(tensor), tensor != nullptr ? tensor->type : Operand::kAbsent, axis,
                              i == 1 && axes != nullptr && axes->starts_with_window});
    if (tensor == nullptr) continue;
    if (node.op != GGML_OP_GET_ROWS || i == 0) bytes += ggml_nbytes(tensor);
    if (follows && tensor == lone_source && axis == plan_.operands[plan_.nodes.back().first_operand].token_axis)
      described.chained = i - 1;
  }
  plan_.nodes.push_back(described);
  ++step.nodes;
  step.is_worth_threads |= bytes >= kBytesWorthThreads;
  last_node_ = &node;
  note_result(node, holder);
}

PlanBuilder::Result PlanBuilder::finish() {
  Result result{std::move(plan_), {whole_.begin(), whole_.end()}, {mirrored_.begin(), mirrored_.end()}, {}};
  for (const auto& [base, holder] : holders_) {
    if (Resident* const resident = Resident::of(base); resident != nullptr && holder == Holder::kLeader)
      result.outdated.push_back(resident);
  }
  return result;
}

}  // namespace symfuse::llama
