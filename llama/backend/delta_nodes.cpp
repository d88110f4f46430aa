#include "backend/delta_nodes.h"

#include <algorithm>
#include <unordered_map>

#include <symfuse/limits.h>

#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

using Nodes = std::vector<const ggml_tensor*>;
/// The nodes that read or write each tensor or its views, in the graph's order.
using Users = std::unordered_map<const ggml_tensor*, Nodes>;

Users find_users(const ggml_cgraph& graph) {
  Users users;
  for (const ggml_tensor* const node : nodes_of(graph)) {
    for (const ggml_tensor* const source : node->src) {
      if (source == nullptr || is_idle(*node)) continue;
      Nodes& own = users[&base_of(*source)];
      if (own.empty() || own.back() != node) own.push_back(node);
    }
  }
  return users;
}

bool is_delta_rule(const ggml_tensor* node) { return node->op == GGML_OP_GATED_DELTA_NET && !is_idle(*node); }

/// Older versions of ggml lay the result out in other ways, and have no count of snapshots.
bool has_known_shapes(const ggml_tensor& result) {
  const ggml_tensor& v = *result.src[2];
  const ggml_tensor& state = *result.src[5];
  const int64_t snapshots = result.op_params[0];
  return snapshots >= 1 && result.src[6] == nullptr && v.ne[0] <= kMaxHeadSize && result.src[1]->ne[0] == v.ne[0] &&
         ggml_are_same_shape(result.src[0], result.src[1]) && result.src[1]->ne[3] == v.ne[3] && state.view_offs == 0 &&
         ggml_nelements(&state) == v.ne[0] * v.ne[0] * v.ne[1] * v.ne[3] &&
         ggml_nelements(&result) == ggml_nelements(&v) + snapshots * ggml_nelements(&state);
}

std::optional<DeltaLayer> match_layer(const ggml_tensor& result, Users& users) {
  const ggml_tensor& picked = base_of(*result.src[5]);
  Resident* const states = picked.op == GGML_OP_GET_ROWS ? Resident::of(picked.src[0]) : nullptr;
  if (states == nullptr || !has_known_shapes(result)) return std::nullopt;
  const auto [size, heads, tokens, sequences] = array_of(result.src[2]).sizes;
  const StateRows rows{states->span().first, heads, size * size * int64_t{sizeof(float)}};
  const auto row_bytes = static_cast<std::size_t>(heads * rows.head_bytes);
  // The row at which a view of whole rows of `base` begins, or -1.
  const auto row_in = [&](const ggml_tensor& base, const ggml_tensor& view) {
    const bool has_rows = &base_of(view) == &base && view.type == GGML_TYPE_F32 && view.nb[1] == row_bytes &&
                          view.ne[0] * sizeof(float) == row_bytes && view.view_offs % row_bytes == 0;
    return has_rows ? static_cast<int64_t>(view.view_offs / row_bytes) : -1;
  };

  const ggml_tensor& table = states->tensor();
  DeltaLayer layer{states, &picked, &result, {}, {}, {}};
  std::span<const ggml_tensor* const> left = users[&table];
  const auto take = [&](ggml_op op, const ggml_tensor& read) -> const ggml_tensor* {
    if (left.empty() || left[0]->op != op || &base_of(*left[0]->src[0]) != &read) return nullptr;
    return std::exchange(left, left.subspan(1))[0];
  };
  const ggml_tensor* const zeroing = take(GGML_OP_FILL, table);
  if (take(GGML_OP_GET_ROWS, table) != &picked) return std::nullopt;
  const ggml_tensor* const moving = take(GGML_OP_CPY, picked);
  const ggml_tensor* const storing = take(GGML_OP_CPY, result);
  if (storing == nullptr || !left.empty() || row_in(table, *picked.src[0]) != 0 || !ggml_is_matrix(&picked) ||
      !ggml_is_contiguous(picked.src[1]) || std::ssize(users[&picked]) != (moving != nullptr ? 2 : 1))
    return std::nullopt;

  const int64_t first_row = row_in(table, *storing);
  const int64_t others = picked.ne[1] - sequences;
  const std::size_t output_bytes = ggml_nelements(result.src[2]) * sizeof(float);
  const auto reads_states = [&](const ggml_tensor* node) {
    return std::ranges::any_of(node->src, [&](const ggml_tensor* view) {
      return view != nullptr && &base_of(*view) == &result && view->view_offs + ggml_nbytes(view) > output_bytes;
    });
  };
  if (first_row < 0 || storing->ne[1] != sequences ||
      storing->ne[2] != std::min<int64_t>(tokens, result.op_params[0]) || storing->src[0]->view_offs != output_bytes ||
      !ggml_is_contiguous(storing->src[0]) || std::ranges::count_if(users[&result], reads_states) != 1)
    return std::nullopt;
  if (zeroing != nullptr && (zeroing->op_params[0] != 0 || row_in(table, *zeroing) < 0 || ggml_nrows(zeroing) != 1))
    return std::nullopt;
  if (moving == nullptr ? others != 0
                        : row_in(picked, *moving->src[0]) != sequences || ggml_nrows(moving) != others ||
                              row_in(table, *moving) != first_row + sequences)
    return std::nullopt;

  layer.replaced = {zeroing, moving, storing};
  layer.pick = {rows, array_of(picked.src[1]), first_row, zeroing != nullptr ? row_in(table, *zeroing) : -1, {}};
  const auto input = [&](int index) { return array_of(result.src[index]); };
  layer.rule = {rows,
                first_row,
                storing->ne[2],
                static_cast<int64_t>(storing->nb[2] / row_bytes),
                input(0),
                input(1),
                input(2),
                input(3),
                input(4),
                address_of(result),
                {}};
  return layer;
}

}  // namespace

std::vector<DeltaLayer> find_delta_layers(const ggml_cgraph& graph) {
  std::vector<DeltaLayer> layers;
  if (std::ranges::none_of(nodes_of(graph), is_delta_rule)) return layers;
  Users users = find_users(graph);
  for (const ggml_tensor* const node : nodes_of(graph)) {
    if (std::optional<DeltaLayer> layer = is_delta_rule(node) ? match_layer(*node, users) : std::nullopt)
      layers.push_back(std::move(*layer));
  }
  return layers;
}

}  // namespace symfuse::llama
