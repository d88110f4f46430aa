#include "backend/runner.h"

#include <algorithm>

#include <fmt/core.h>

#include "backend/cache_layer.h"
#include "backend/report.h"
#include "backend/tensors.h"
#include "job/start.h"

namespace symfuse::llama {
namespace {

/// The cells in an input, which may be null.
std::span<const int64_t> cells_in(const ggml_tensor* input) {
  if (input == nullptr) return {};
  return {static_cast<const int64_t*>(input->data), static_cast<std::size_t>(ggml_nelements(input))};
}

/// A mask in fp32 is converted into `storage`. An input is contiguous.
CellMask in_fp16(CellMask cells, std::vector<ggml_fp16_t>& storage) {
  Array& mask = cells.mask;
  if (mask.type == DType::kFloat16) return cells;
  storage.resize(mask.rows() * mask.sizes[0]);
  ggml_fp32_to_fp16_row(reinterpret_cast<const float*>(mask.data), storage.data(), std::ssize(storage));
  mask.data = reinterpret_cast<Address>(storage.data());
  for (int64_t& stride : mask.strides) stride /= 2;
  return cells;
}

}  // namespace

Runner::~Runner() {
  forget_plans();
  for (const Id id : forgotten_) tidy_up([&](Leader& leader) { leader.drop(id); });
}

void Runner::share_with(ggml_backend_dev_t gpu) {
  if (!sharer_) sharer_.emplace(gpu, job_plan().gpu_share);
}

void Runner::forget_plans() {
  for (const auto& [uid, parts] : std::exchange(plans_, {})) {
    for (const Part& part : parts) forgotten_.push_back(part.id);
  }
}

void Runner::run(const ggml_cgraph& graph) try {
  if (graph.uid == 0) forget_plans();
  const Leader::Turn leader(threads_);
  auto known = plans_.find(graph.uid);
  if (known == plans_.end()) known = plans_.emplace(graph.uid, compile_parts(*leader, graph)).first;
  for (Part& part : known->second) {
    if (part.shared && sharer_) {
      sharer_->run(*leader, *part.shared, arrivals_, [&] { run_on_pes(*leader, part); });
    } else {
      arrivals_.wait();
      run_on_pes(*leader, part);
    }
  }
  arrivals_.wait();
} catch (...) {
  arrivals_.wait();  // The scheduler may now free what they are copied to.
  throw;
}

std::vector<Runner::Part> Runner::compile_parts(Leader& leader, const ggml_cgraph& graph) {
  std::vector<Part> parts;
  int first = 0;
  const auto add_part_until = [&](int end, const std::optional<MoeBlock>& shared) {
    ggml_cgraph some = graph;
    some.nodes += first;
    some.n_nodes = end - std::exchange(first, end);
    if (some.n_nodes == 0) return;
    parts.push_back({leader.new_id(), compile(leader, some, face_), shared});
    say_what_is_slow(parts.back().graph);
  };
  for (int index = 0; sharer_ && index < graph.n_nodes; index = std::max(index + 1, first)) {
    const ggml_tensor& node = *graph.nodes[index];
    if (node.op != GGML_OP_MUL_MAT_ID || is_idle(node)) continue;
    if (const std::optional<MoeBlock> block = find_block(graph, index); block && sharer_->can_share(*block, node)) {
      add_part_until(index, std::nullopt);
      add_part_until(block->end, block);
    }
  }
  add_part_until(graph.n_nodes, std::nullopt);
  return parts;
}

void Runner::run_on_pes(Leader& leader, Part& part) {
  const CompiledGraph& compiled = part.graph;
  prepare_tensors(leader, compiled);
  arrange_caches(leader, compiled);
  replay(leader, part);

  for (Resident* const tensor : compiled.outdated) tensor->note_change(tensor->span());
  for (std::size_t i = 0; i < compiled.accesses.size(); ++i) {
    for (CacheLayer* const layer : compiled.accesses[i].layers)
      layer->note_stored(accesses_[i].written, accesses_[i].positions);
  }
}

/// None of this gives an order unless something has changed since the last batch.
void Runner::prepare_tensors(Leader& leader, const CompiledGraph& graph) const {
  for (Resident* const cache : graph.at_home) {
    if (!cache->layer) continue;
    cache->layer->bring_all_home(leader);
    cache->cells->forget_all();
  }
  for (const ggml_tensor* const store : graph.lone_stores) {
    Resident& cache = *Resident::of(store);
    for (const int64_t cell : cells_in(store->src[1])) {
      if (cache.layer) cache.layer->bring_home(leader, RowRange{cell, 1});
      cache.cells->forget(cell);
      cache.note_change({address_of(*store) + cell * store->nb[1], static_cast<int64_t>(store->nb[1])});
    }
  }
  for (const auto& [matrix, role] : graph.copied) matrix->pack_copy(leader, role);
  for (Resident* const tensor : graph.whole) tensor->unsplit(leader);
  for (const auto& [states, rows] : graph.split_states) states->split(leader, rows);
  for (Resident* const tensor : graph.mirrored) tensor->mirror(leader);
}

void Runner::arrange_caches(Leader& leader, const CompiledGraph& graph) {
  accesses_.resize(graph.accesses.size());
  for (std::size_t i = 0; i < accesses_.size(); ++i) {
    const auto& [cells, mask, narrows_mask, written, layers] = graph.accesses[i];
    if (written[1] != nullptr && !std::ranges::equal(cells_in(written[0]), cells_in(written[1])))
      throw std::runtime_error("a batch puts its keys and its values into different cells of the cache");
    cells->arrange(accesses_[i], in_fp16(mask, converted_mask_), cells_in(written[0]), narrows_mask);
    for (CacheLayer* const layer : layers) layer->prepare(leader, *cells);
  }
}

void Runner::replay(Leader& leader, Part& part) {
  const Plan& plan = part.graph.plan;
  const bool is_new = !std::exchange(part.is_installed, true);
  Attachment& attachment = leader.attachment();
  if (is_new)
    attachment.put(plan.steps, plan.nodes, plan.operands, plan.scratch, plan.inputs, std::exchange(forgotten_, {}));
  for (const Span input : plan.inputs)
    attachment.put(std::span(reinterpret_cast<std::byte*>(input.first), input.bytes));
  for (const CacheAccess& access : accesses_) access.put_into(attachment);
  leader.give(Replay{part.id, is_new, plan.tokens, static_cast<int>(accesses_.size())});
}

/// A graph that multiplies no weights, as that of a context shift, is no attention.
void Runner::say_what_is_slow(const CompiledGraph& graph) {
  const auto multiplies = [](const Step& step) { return std::holds_alternative<Multiply>(step); };
  if (graph.slow_attention.empty() || std::ranges::none_of(graph.plan.steps, multiplies) ||
      std::exchange(has_spoken_, true))
    return;
  fmt::print(stderr, "symfuse: {}, {}.\n", graph.slow_attention, kCostOfGgmlsAttention);
}

}  // namespace symfuse::llama
