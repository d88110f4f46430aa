#include "backend/attention_nodes.h"

#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include <symfuse/limits.h>

#include "backend/cache_layer.h"
#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

using Nodes = std::vector<const ggml_tensor*>;

/// The sources of FLASH_ATTN_EXT.
enum Source { kQ, kK, kV, kMask, kSinks, kLists };

float parameter(const ggml_tensor& node, int index) { return std::bit_cast<float>(node.op_params[index]); }
bool has_alibi(const ggml_tensor& attention) { return parameter(attention, 1) != 0; }

bool has_float_rows(const ggml_tensor& tensor) {
  return float_type_of(tensor) && tensor.nb[0] == ggml_type_size(tensor.type);
}

std::optional<KvType> kv_type_of(const ggml_tensor& tensor) {
  for (const KvType type : {KvType::kF32, KvType::kF16, KvType::kBf16, KvType::kQ8_0, KvType::kQ4_0}) {
    if (name_of(type) == ggml_type_name(tensor.type)) return type;
  }
  return std::nullopt;
}

Resident* cache_under(const ggml_tensor* tensor) {
  Resident* const resident = Resident::of(tensor);
  return resident != nullptr && resident->cells != nullptr ? resident : nullptr;
}

/// What our operator asks with or without a cache.
bool is_plain_attention(const ggml_tensor& node) {
  if (node.op != GGML_OP_FLASH_ATTN_EXT || has_alibi(node) || parameter(node, 2) < 0) return false;
  const ggml_tensor& q = *node.src[kQ];
  const ggml_tensor* const mask = node.src[kMask];
  return has_float_rows(q) && std::max(q.ne[0], node.ne[0]) <= kMaxHeadSize &&
         node.src[kK]->ne[2] == node.src[kV]->ne[2] &&
         std::all_of(node.src + kLists + 1, std::end(node.src), [](auto* source) { return source == nullptr; }) &&
         (mask == nullptr || (mask->type == GGML_TYPE_F16 && mask->ne[1] == q.ne[1] && mask->ne[2] == 1));
}

/// Older versions of llama.cpp make the mask in fp32, and cast it.
const ggml_tensor* before_cast(const ggml_tensor* mask) {
  return mask->op == GGML_OP_CPY && mask->src[0]->type == GGML_TYPE_F32 ? mask->src[0] : mask;
}

/// The input from which a mask is made, by steps that can only hide more.
const ggml_tensor* input_under(const ggml_tensor* mask) {
  mask = before_cast(mask);
  if (mask->op == GGML_OP_NONE) return (mask->flags & GGML_TENSOR_FLAG_INPUT) != 0 ? mask : nullptr;
  const int sources = mask->op == GGML_OP_ADD ? 2 : has_op(*mask, "TOP_K_MASK") ? 1 : 0;
  for (const ggml_tensor* const source : std::span(mask->src, sources)) {
    const bool is_alike = ggml_are_same_shape(source, mask) && source->type == mask->type;
    if (const ggml_tensor* const input = is_alike ? input_under(source) : nullptr) return input;
  }
  return nullptr;
}

/// Whether a view is [size, cells, heads, streams] of a cache's rows, whose heads have `head_size`.
bool views_heads(const ggml_tensor& view, int64_t head_size) {
  const ggml_tensor& cache = base_of(view);
  return view.type == cache.type && head_size % ggml_blck_size(view.type) == 0 &&
         view.ne[0] % ggml_blck_size(view.type) == 0 && cache.ne[0] == head_size * view.ne[2] &&
         view.nb[0] == cache.nb[0] && view.nb[1] == cache.nb[1] && view.nb[2] == ggml_row_size(view.type, head_size) &&
         view.nb[3] % cache.nb[1] == 0 && view.view_offs % cache.nb[1] == 0;
}

std::optional<CachedAttention> match_attention(const ggml_tensor& node) {
  if (!is_plain_attention(node) || node.src[kMask] == nullptr) return std::nullopt;
  const ggml_tensor& q = *node.src[kQ];
  const ggml_tensor& k = *node.src[kK];
  const ggml_tensor& v = *node.src[kV];
  const ggml_tensor* const lists = node.src[kLists];
  const ggml_tensor* const mask = input_under(node.src[kMask]);
  Resident* const keys = cache_under(&k);
  Resident* const values = cache_under(&v);
  if (keys == nullptr || values == nullptr || keys->cells != values->cells || !kv_type_of(k) || !kv_type_of(v) ||
      mask == nullptr || mask->ne[3] != q.ne[3] || (lists != nullptr ? lists->op != GGML_OP_NONE : k.ne[3] != q.ne[3]))
    return std::nullopt;

  const bool latent = keys == values;
  const auto cells_of = [](const ggml_tensor& view) {
    return std::pair{static_cast<int64_t>(view.view_offs / view.nb[1]), static_cast<int64_t>(view.nb[3] / view.nb[1])};
  };
  if (!views_heads(k, k.ne[0]) || !views_heads(v, (latent ? k : v).ne[0]) || v.ne[0] > (latent ? k : v).ne[0] ||
      cells_of(k) != cells_of(v) || (q.ne[1] > 1 && q.ne[3] > 1 && q.nb[3] != q.ne[1] * q.nb[1]))
    return std::nullopt;

  MakeCache shape{0, ggml_nrows(&keys->tensor()), k.ne[2], k.ne[0], v.ne[0], *kv_type_of(k), *kv_type_of(v), latent,
                  {}};
  std::string_view(keys->tensor().name).copy(shape.name.data(), shape.name.size() - 1);
  if (lists != nullptr && cells_of(k).first != 0) return std::nullopt;
  return CachedAttention{keys,
                         latent ? nullptr : values,
                         shape,
                         {array_of(mask), array_of(lists), cells_of(k).first, cells_of(k).second},
                         mask != before_cast(node.src[kMask]),
                         {},
                         {&node}};
}

/// Whether a node writes whole rows of the cache, at cells that are an input.
bool is_store(const ggml_tensor& node, const Resident& cache) {
  if (node.op != GGML_OP_SET_ROWS || Resident::of(&node) != &cache) return false;
  const ggml_tensor& rows = *node.src[0];
  const ggml_tensor& cells = *node.src[1];
  return node.view_offs == 0 && ggml_is_matrix(&node) && node.nb[1] == cache.tensor().nb[1] &&
         node.ne[0] == cache.tensor().ne[0] && has_float_rows(rows) && cache_under(&rows) == nullptr &&
         cells.type == GGML_TYPE_I64 && cells.op == GGML_OP_NONE && (cells.flags & GGML_TENSOR_FLAG_INPUT) != 0;
}

class Survey {
 public:
  explicit Survey(const ggml_cgraph& graph) {
    for (const ggml_tensor* const node : nodes_of(graph)) {
      if (is_idle(*node)) continue;
      for (const ggml_tensor* const source : node->src) note_use(cache_under(source), node);
      note_use(cache_under(node), node);
      if (node->op == GGML_OP_SET_ROWS && last_ != nullptr) follower_[last_] = node;
      last_ = node;
    }
  }

  CacheUses sort_out() {
    CacheUses uses;
    for (Resident* const cache : caches_) {
      if (std::optional<CachedAttention> layer = match_layer(*cache)) uses.attended.push_back(std::move(*layer));
    }
    for (const CachedAttention& layer : uses.attended) {
      for (Resident* const cache : {layer.keys, layer.values}) users_.erase(cache);
    }
    for (Resident* const cache : caches_) {
      if (!users_.contains(cache)) continue;
      const Nodes& users = users_.at(cache);
      if (std::ranges::all_of(users, [&](const ggml_tensor* node) { return is_store(*node, *cache); })) {
        uses.lone_stores.insert(uses.lone_stores.end(), users.begin(), users.end());
        continue;
      }
      uses.at_home.push_back(cache);
      for (const ggml_tensor* const node : users) {
        if (uses.reason.empty()) uses.reason = reason_for_ggml(*node, cache->tensor());
      }
    }
    return uses;
  }

 private:
  void note_use(Resident* cache, const ggml_tensor* node) {
    if (cache == nullptr) return;
    Nodes& users = users_[cache];
    if (users.empty()) caches_.push_back(cache);
    if (users.empty() || users.back() != node) users.push_back(node);
  }

  /// The layer of which these are the keys. Each of its tensors is written at most once, and then only attended to.
  std::optional<CachedAttention> match_layer(Resident& keys) {
    const auto take_store = [&](Resident& cache, const ggml_tensor*& store) {
      const Nodes& users = users_[&cache];
      store = is_store(*users[0], cache) ? users[0] : nullptr;
      return std::span(users).subspan(store != nullptr ? 1 : 0);
    };
    std::array<const ggml_tensor*, 2> stores{};
    const std::span attends = take_store(keys, stores[0]);
    std::optional<CachedAttention> layer = attends.empty() ? std::nullopt : match_attention(*attends[0]);
    if (!layer || layer->keys != &keys || (keys.layer && !keys.layer->has_shape(layer->shape, layer->values)))
      return std::nullopt;
    for (const ggml_tensor* const node : attends.subspan(1)) {
      const std::optional<CachedAttention> other = match_attention(*node);
      if (!other || other->shape != layer->shape || other->values != layer->values || other->mask != layer->mask ||
          other->narrows_mask != layer->narrows_mask)
        return std::nullopt;
    }
    if (layer->values != nullptr &&
        (!std::ranges::equal(take_store(*layer->values, stores[1]), attends) || !are_a_pair(stores)))
      return std::nullopt;
    for (const ggml_tensor* const store : stores) {
      if (store != nullptr && store->src[0]->ne[1] != layer->mask.mask.rows()) return std::nullopt;
    }
    layer->stores = stores;
    layer->attends.assign(attends.begin(), attends.end());
    return layer;
  }

  /// The two are one step, so no node between them may reuse the memory of the first one's rows.
  bool are_a_pair(const std::array<const ggml_tensor*, 2>& stores) {
    return stores[0] == nullptr ? stores[1] == nullptr : stores[1] != nullptr && follower_[stores[0]] == stores[1];
  }

  static std::string reason_for_ggml(const ggml_tensor& node, const ggml_tensor& cache) {
    if (node.op == GGML_OP_SET_ROWS || node.op == GGML_OP_GET_ROWS || has_op(node, "LIGHTNING_INDEXER")) return {};
    if (node.op == GGML_OP_MUL_MAT) return "flash attention is off";
    if (node.op != GGML_OP_FLASH_ATTN_EXT) return fmt::format("the graph applies {} to the cache", ggml_op_desc(&node));
    if (!kv_type_of(cache)) return fmt::format("symfuse has no cache of {}", ggml_type_name(cache.type));
    return has_alibi(node) ? "the model has ALiBi" : "symfuse does not know this model's use of the cache";
  }

  std::vector<Resident*> caches_;  ///< In the order of their first use.
  std::map<Resident*, Nodes> users_;
  std::map<const ggml_tensor*, const ggml_tensor*> follower_;
  const ggml_tensor* last_ = nullptr;
};

}  // namespace

CacheUses find_cache_uses(const ggml_cgraph& graph) { return Survey(graph).sort_out(); }

bool is_attention_on_arrays(const ggml_tensor& node) {
  if (!is_plain_attention(node) || node.src[kLists] != nullptr) return false;
  return std::ranges::all_of(std::array{node.src[kK], node.src[kV]},
                             [&](const ggml_tensor* array) {
                               return has_float_rows(*array) &&
                                      base_of(*array).buffer->usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE &&
                                      array->ne[3] == node.src[kQ]->ne[3];
                             }) &&
         (node.src[kMask] == nullptr || node.src[kMask]->ne[3] == 1 || node.src[kMask]->ne[3] == node.src[kQ]->ne[3]);
}

Queries queries_of(const ggml_tensor& attention) {
  return {array_of(attention.src[kQ]), array_of(attention.src[kSinks]), {},
          address_of(attention),       parameter(attention, 0),         parameter(attention, 2)};
}

}  // namespace symfuse::llama
