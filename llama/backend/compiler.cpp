#include "backend/compiler.h"

#include <algorithm>

#include <fmt/core.h>

#include "backend/cache_layer.h"
#include "backend/moe_block.h"
#include "backend/recurrent_nodes.h"
#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

using Read = PlanBuilder::Read;

/// The small steps of a shorter batch cost less than the exchanges that sharing them takes.
constexpr int64_t kLeastTokensToShare = 32;

bool overlap(Span one, Span other) { return one.first < other.end() && other.first < one.end(); }

/// A cache that the user has left on the CPU.
bool is_foreign_cache(const ggml_tensor* tensor) {
  return tensor != nullptr && !is_in_our_buffer(tensor) &&
         base_of(*tensor).buffer->usage == GGML_BACKEND_BUFFER_USAGE_ANY;
}

bool reads_foreign_cache(const ggml_tensor* node) {
  return !is_idle(*node) && std::ranges::any_of(node->src, is_foreign_cache);
}

/// The rows of the first dense product, if they are enough to share.
int64_t tokens_to_share(const ggml_cgraph& graph, int pes) {
  for (const ggml_tensor* const node : nodes_of(graph)) {
    if (is_idle(*node) || role_in_product(*node) != Role::kDense) continue;
    const int64_t rows = ggml_nrows(node);
    return rows >= std::max<int64_t>(kLeastTokensToShare, pes) ? rows : 0;
  }
  return 0;
}

class Compiler {
 public:
  Compiler(Leader& leader, const ggml_cgraph& graph, Face face) : leader_(leader), graph_(graph), face_(face) {}

  CompiledGraph run() {
    for (const ggml_tensor* const node : nodes_of(graph_)) restore_what_is_read(*node);
    for (const CachedAttention& layer : caches_.attended) add_layer(layer);
    for (const RecurrentLayer& layer : recurrent_layers_) {
      for (const ggml_tensor* const node : layer.nodes) recurrent_steps_.emplace(node, &layer);
    }
    for (int index = 0; index < graph_.n_nodes;) index = add_from(index);
    bring_results_to_leader();
    static_cast<PlanBuilder::Result&>(compiled_) = builder_.finish();
    compiled_.lone_stores = caches_.lone_stores;
    for (const ggml_tensor* const store : caches_.lone_stores) std::erase(compiled_.outdated, Resident::of(store));
    compiled_.at_home = caches_.at_home;
    compiled_.slow_attention = reads_foreign_cache_ ? "the cache is not offloaded" : caches_.reason;
    return std::move(compiled_);
  }

 private:
  /// A step on a cache, and the node in whose place it stands.
  struct CacheStep {
    const CachedAttention* layer;
    std::int32_t access;
  };

  /// Whether the workers run ggml's nodes too. They do not where PE 0 would have to send them the input of most, or
  /// where a callback, which takes a graph apart and so leaves it no id, may read any tensor.
  bool workers_run_nodes() const {
    return leader_.world().size() > 1 && !leader_.pe_without_kernels() && face_ == Face::kLayers && graph_.uid != 0 &&
           caches_.reason.empty() && !reads_foreign_cache_;
  }

  /// Our products take their matrix as it is packed. Any other use needs its bytes.
  void restore_what_is_read(const ggml_tensor& node) {
    if (is_idle(node)) return;
    for (const ggml_tensor* const source : std::span(node.src).subspan(role_in_product(node) ? 1 : 0)) {
      if (Resident* const resident = Resident::of(source); resident != nullptr && resident->packed)
        resident->restore_bytes(leader_, workers_run_nodes_ && !needs_leader(node) ? Holder::kAll : Holder::kLeader);
    }
  }

  /// Adds the step that starts at the node `first`, and returns the node after it.
  int add_from(int first) {
    const ggml_tensor& node = *graph_.nodes[first];
    if (is_idle(node)) return first + 1;
    if (const auto found = cache_steps_.find(&node); found != cache_steps_.end()) {
      node.op == GGML_OP_SET_ROWS ? add_store(node, found->second) : add_attention(node, found->second);
    } else if (const auto layer = recurrent_steps_.find(&node); layer != recurrent_steps_.end()) {
      add_recurrent_step(node, *layer->second);
    } else if (const std::optional<Role> role = role_in_product(node); role == Role::kDense) {
      return add_dense_products(first);
    } else if (role == Role::kHeads) {
      add_on_all(MultiplyHeads{weights_of(node).ids[0], array_of(node.src[1]), address_of(node)}, node,
                 {{node.src[1]}});
    } else if (role) {
      return add_experts(first);
    } else if (is_attention_on_arrays(node)) {
      add_attention_on_arrays(node);
    } else {
      add_for_ggml(first);
    }
    return first + 1;
  }

  void add_on_all(const Step& step, const ggml_tensor& result, std::initializer_list<Read> reads) {
    builder_.bring(Holder::kAll, reads);
    builder_.add(step);
    builder_.note_result(result, Holder::kAll);
  }

  const PackedTensor& weights_of(const ggml_tensor& product) {
    if (const PackedTensor* const weights = packed(product.src[0])) {
      if (weights->count == 0) throw std::runtime_error(fmt::format("{} has not been loaded", product.src[0]->name));
      return *weights;
    }
    const auto [matrix, role] = compiled_.copied.emplace_back(Resident::of(product.src[0]), *role_in_product(product));
    return matrix->pack_copy(leader_, role);
  }

  int token_axis(const ggml_tensor& rows) const {
    return builder_.tokens() > 0 ? outer_axis(rows, builder_.tokens()) : kNoAxis;
  }

  /// Products that follow each other and take the same rows, as q, k and v do, are one call for each kind of holder.
  int add_dense_products(int first) {
    const ggml_tensor* const x = graph_.nodes[first]->src[1];
    std::map<Holder, std::vector<std::pair<const ggml_tensor*, Id>>> calls;
    int index = first;
    for (int count = 0; index < graph_.n_nodes && count < Multiply::kMost; ++index) {
      const ggml_tensor& node = *graph_.nodes[index];
      if (is_idle(node)) continue;
      if (role_in_product(node) != Role::kDense || node.src[1] != x) break;
      const PackedTensor& weights = weights_of(node);
      calls[weights.holder].emplace_back(&node, weights.ids[0]);
      ++count;
    }
    for (const auto& [weights_holder, products] : calls) {
      const bool is_for_leader =
          std::ranges::none_of(products, [&](const auto& each) { return uses_[each.first] > 0; });
      Multiply step{{}, {}, 0, array_of(x), Holder::kAll};
      if (!workers_run_nodes_ || weights_holder == Holder::kLeader || is_for_leader) {
        step.holder = Holder::kLeader;
      } else if (token_axis(*x) != kNoAxis && (builder_.is_split(x) || weights_holder == Holder::kAll)) {
        step.holder = Holder::kSplit;
      }
      builder_.bring(step.holder, {{x, token_axis(*x)}});
      for (const auto& [node, id] : products) {
        step.weights.at(step.count) = id;
        step.outs.at(step.count++) = address_of(*node);
        builder_.note_result(*node, step.holder);
      }
      builder_.add(step);
    }
    return index;
  }

  int add_experts(int first) {
    if (const std::optional<MoeBlock> block = find_block(graph_, first)) {
      add_block(*block);
      return block->end;
    }
    const ggml_tensor& node = *graph_.nodes[first];
    const PackedTensor& weights = weights_of(node);
    for (int stack = 0; stack < weights.count; ++stack) {
      MultiplyRouted step{weights.ids.at(stack), array_of(node.src[1]), array_of(node.src[2]), array_of(&node)};
      step.out.sizes[0] /= weights.count;
      step.out.data += stack * step.out.sizes[0] * step.out.strides[0];
      add_on_all(step, node, {{node.src[1]}, {node.src[2]}});
    }
    return first + 1;
  }

  void add_block(const MoeBlock& block) {
    leader_.fuse(block.layer, block.biases, block.factors);
    const bool is_in_place = block.x->data == block.out->data && ggml_is_contiguous(block.x);
    const bool is_split = token_axis(*block.x) == 2 && builder_.is_split(block.x);
    Forward step{.layer = block.layer.down.id,
                 .x = array_of(block.x),
                 .ids = array_of(block.ids),
                 .weights = array_of(block.weights),
                 .slots = block.slots,
                 .out = address_of(*block.out),
                 .out_overlaps_x = !is_in_place && overlap(span_of(*block.x), span_of(*block.out)),
                 .holder = !workers_run_nodes_ ? Holder::kLeader
                           : is_split          ? Holder::kSplit
                                               : Holder::kAll};
    builder_.bring(step.holder, {{block.x, 2}, {block.ids, 1}, {block.weights, 2}});
    builder_.add(step);
    builder_.note_result(*block.out, step.holder);
  }

  /// Makes its cache if that is new, and finds the access that it shares.
  void add_layer(const CachedAttention& layer) {
    if (!layer.keys->layer) {
      MakeCache shape = layer.shape;
      shape.id = leader_.new_id();
      layer.keys->layer = std::make_shared<CacheLayer>(leader_, shape, *layer.keys, layer.values);
      if (layer.values != nullptr) layer.values->layer = layer.keys->layer;
    }
    CompiledGraph::Access wanted{layer.keys->cells, layer.mask, layer.narrows_mask, {}, {}};
    for (std::size_t i = 0; i < layer.stores.size(); ++i)
      wanted.written[i] = layer.stores[i] != nullptr ? layer.stores[i]->src[1] : nullptr;
    std::vector<CompiledGraph::Access>& accesses = compiled_.accesses;
    auto access = std::ranges::find_if(accesses, [&](const CompiledGraph::Access& each) {
      return std::tie(each.cells, each.mask, each.narrows_mask, each.written) ==
             std::tie(wanted.cells, wanted.mask, wanted.narrows_mask, wanted.written);
    });
    if (access == accesses.end()) access = accesses.insert(access, wanted);
    access->layers.push_back(layer.keys->layer.get());

    const CacheStep step{&layer, static_cast<std::int32_t>(access - accesses.begin())};
    for (const ggml_tensor* const node : layer.stores) cache_steps_.emplace(node, step);
    for (const ggml_tensor* const node : layer.attends) cache_steps_.emplace(node, step);
  }

  void add_store(const ggml_tensor& node, const CacheStep& step) {
    const auto [keys, values] = step.layer->stores;
    if (&node != keys) return;
    const ggml_tensor* const v = values != nullptr ? values->src[0] : nullptr;
    builder_.bring(Holder::kAll, {{keys->src[0]}, {v}});
    builder_.add(Store{step.layer->keys->layer->id(), step.access, array_of(keys->src[0]), array_of(v)});
  }

  void add_attention(const ggml_tensor& node, const CacheStep& step) {
    const ggml_tensor* const mask = step.layer->narrows_mask ? node.src[3] : nullptr;
    Attend attend{step.layer->keys->layer->id(), step.access, queries_of(node)};
    attend.queries.mask = array_of(mask);
    add_on_all(attend, node, {{node.src[0]}, {mask}, {node.src[4]}});
  }

  void add_attention_on_arrays(const ggml_tensor& node) {
    AttendArrays step{queries_of(node), array_of(node.src[1]), array_of(node.src[2])};
    step.queries.mask = array_of(node.src[3]);
    add_on_all(step, node, {{node.src[0]}, {node.src[1]}, {node.src[2]}, {node.src[3]}, {node.src[4]}});
  }

  void add_recurrent_step(const ggml_tensor& node, RecurrentLayer layer) {
    const Holder inputs = workers_run_nodes_ ? Holder::kAll : Holder::kLeader;
    layer.pick.holder = layer.recur.holder = workers_run_nodes_ ? Holder::kSplit : Holder::kLeader;
    if (&node == layer.first_reader) {
      builder_.bring(inputs, {{layer.sources}});
      builder_.add(layer.pick);
    }
    if (&node != layer.result) return;
    for (const ggml_tensor* const source : layer.inputs) builder_.bring(inputs, {{source}});
    builder_.add(layer.recur);
    builder_.note_result(node, inputs);
    if (workers_run_nodes_) {
      compiled_.split_states.emplace_back(layer.states, layer.recur.states);
    } else {
      builder_.bring(Holder::kLeader, {{&layer.states->tensor()}});
      builder_.note_result(layer.states->tensor(), Holder::kLeader);
    }
  }

  /// A custom operation is a pointer to a function, and a table of embeddings is too large to mirror.
  bool needs_leader(const ggml_tensor& node) const {
    return std::string_view(ggml_op_name(node.op)).find("CUSTOM") != std::string_view::npos ||
           (node.op == GGML_OP_GET_ROWS && base_of(*node.src[0]).buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS) ||
           (node.op == GGML_OP_SET_ROWS && std::ranges::count(caches_.lone_stores, &node) > 0);
  }

  void add_for_ggml(int index) {
    const ggml_tensor& node = *graph_.nodes[index];
    const ggml_tensor* const before =
        index > 0 && ggml_node_has_n_uses(&graph_, index - 1, 1) ? graph_.nodes[index - 1] : nullptr;
    if (!workers_run_nodes_ || needs_leader(node)) return builder_.add_node(node, Holder::kLeader, nullptr, before);
    const bool may_split = builder_.tokens() > 0 && Resident::of(&node) == nullptr;
    const std::optional<TokenAxes> axes = may_split ? token_axes_of(node, builder_.tokens()) : std::nullopt;
    builder_.add_node(node, axes ? Holder::kSplit : Holder::kAll, axes ? &*axes : nullptr, before);
  }

  /// llama.cpp, and the other parts of its graph, read PE 0's memory.
  void bring_results_to_leader() {
    for (int index = 0; index < graph_.n_nodes && builder_.tokens() > 0; ++index) {
      const ggml_tensor* const node = graph_.nodes[index];
      if (!builder_.is_split(node)) continue;
      if ((node->flags & GGML_TENSOR_FLAG_OUTPUT) != 0 || uses_[node] == 0 ||
          ggml_node_get_use_count(&graph_, index) > uses_[node])
        builder_.bring(Holder::kLeader, {{node}});
    }
  }

  std::unordered_map<const ggml_tensor*, int> count_uses() const {
    std::unordered_map<const ggml_tensor*, int> uses;
    for (const ggml_tensor* const node : workers_run_nodes_ ? nodes_of(graph_) : std::span<ggml_tensor* const>()) {
      for (const ggml_tensor* const source : node->src) {
        if (source != nullptr) ++uses[source];
      }
    }
    return uses;
  }

  Leader& leader_;
  const ggml_cgraph& graph_;
  const Face face_;
  const CacheUses caches_ = find_cache_uses(graph_);
  const std::vector<RecurrentLayer> recurrent_layers_ =
      graph_.uid != 0 ? find_recurrent_layers(graph_) : std::vector<RecurrentLayer>();
  const bool reads_foreign_cache_ = std::ranges::any_of(nodes_of(graph_), reads_foreign_cache);
  const bool workers_run_nodes_ = workers_run_nodes();
  std::unordered_map<const ggml_tensor*, int> uses_ = count_uses();  ///< Within this part of the model's graph.
  std::unordered_map<const ggml_tensor*, CacheStep> cache_steps_;
  std::unordered_map<const ggml_tensor*, const RecurrentLayer*> recurrent_steps_;
  PlanBuilder builder_{leader_.world().size(),
                       workers_run_nodes_ ? tokens_to_share(graph_, leader_.world().size()) : 0};
  CompiledGraph compiled_;
};

}  // namespace

CompiledGraph compile(Leader& leader, const ggml_cgraph& graph, Face face) {
  return Compiler(leader, graph, face).run();
}

}  // namespace symfuse::llama
