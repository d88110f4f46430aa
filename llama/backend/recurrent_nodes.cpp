#include "backend/recurrent_nodes.h"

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

bool is_recurrent(const ggml_tensor* node) {
  return (node->op == GGML_OP_GATED_DELTA_NET || node->op == GGML_OP_SSM_SCAN) && !is_idle(*node);
}

/// The sources of either operation. `values` are [rows of a state, heads, tokens, sequences], and `keys` have a size
/// for its columns.
struct Operands {
  explicit Operands(const ggml_tensor& result)
      : is_scan(result.op == GGML_OP_SSM_SCAN),
        state(*result.src[is_scan ? 0 : 5]),
        keys(*result.src[is_scan ? 4 : 1]),
        values(*result.src[is_scan ? 1 : 2]) {}

  const bool is_scan;
  const ggml_tensor& state;
  const ggml_tensor& keys;
  const ggml_tensor& values;
};

/// Older versions of ggml lay the result out in other ways, and have no count of snapshots.
bool has_known_shapes(const ggml_tensor& result) {
  const auto& [is_scan, state, keys, values] = Operands(result);
  const int64_t snapshots = result.op_params[0];
  const int64_t states = keys.ne[0] * values.ne[0] * values.ne[1] * values.ne[3];
  return snapshots >= 1 && result.src[is_scan ? 7 : 6] == nullptr && keys.ne[0] <= kMaxHeadSize &&
         ggml_are_same_shape(result.src[is_scan ? 5 : 0], &keys) && keys.ne[3] == values.ne[3] &&
         state.view_offs == 0 && (is_scan || ggml_nelements(&state) == states) &&
         ggml_nelements(&result) == ggml_nelements(&values) + snapshots * states;
}

/// The nodes that use a layer's table of states, if they are those of the pattern.
struct TableUses {
  const ggml_tensor* zeroing;
  const ggml_tensor* picked;
  const ggml_tensor* moving;
  const ggml_tensor* storing;
};

std::optional<TableUses> match_uses(const ggml_tensor& table, const ggml_tensor& result, Users& users) {
  std::span<const ggml_tensor* const> left = users[&table];
  const auto take = [&](ggml_op op, const ggml_tensor* read) -> const ggml_tensor* {
    if (left.empty() || left[0]->op != op || &base_of(*left[0]->src[0]) != read) return nullptr;
    return std::exchange(left, left.subspan(1))[0];
  };
  const Operands operands(result);
  TableUses uses{};
  uses.zeroing = take(GGML_OP_FILL, &table);
  if (operands.is_scan && take(GGML_OP_SSM_SCAN, &table) != &result) return std::nullopt;
  uses.picked = take(GGML_OP_GET_ROWS, &table);
  uses.moving = take(GGML_OP_CPY, uses.picked);
  uses.storing = take(GGML_OP_CPY, &result);
  const int readers_of_picked = (uses.moving != nullptr ? 1 : 0) + (operands.is_scan ? 0 : 1);
  if (uses.storing == nullptr || !left.empty() || std::ssize(users[uses.picked]) != readers_of_picked ||
      (!operands.is_scan && uses.picked != &base_of(operands.state)))
    return std::nullopt;
  return uses;
}

/// Whether `picked`, which may be null, is the table's rows at the `sources` from `first` on.
bool picks(const ggml_tensor* picked, const ggml_tensor& sources, int64_t first) {
  if (picked == nullptr) return sources.ne[0] == first;
  const ggml_tensor& own = *picked->src[1];
  return ggml_is_matrix(picked) && ggml_is_contiguous(&own) && own.ne[0] == sources.ne[0] - first &&
         address_of(own) == address_of(sources) + first * sizeof(std::int32_t);
}

/// A scan's steps have no axis for their size of 1.
std::array<Array, 5> arrays_of(std::span<ggml_tensor* const> inputs, bool is_scan) {
  std::array<Array, 5> arrays;
  std::ranges::transform(inputs, arrays.begin(), array_of);
  if (Array& dt = arrays[1]; is_scan) {
    dt.sizes = {1, dt.sizes[0], dt.sizes[1], dt.sizes[2]};
    dt.strides = {dt.strides[0], dt.strides[0], dt.strides[1], dt.strides[2]};
  }
  return arrays;
}

std::optional<RecurrentLayer> match_layer(const ggml_tensor& result, Users& users) {
  const Operands operands(result);
  const bool is_scan = operands.is_scan;
  const ggml_tensor& state = base_of(operands.state);
  Resident* const states = Resident::of(state.op == GGML_OP_GET_ROWS ? state.src[0] : &state);
  if (states == nullptr || !has_known_shapes(result)) return std::nullopt;
  const ggml_tensor& table = states->tensor();
  const std::optional<TableUses> uses = match_uses(table, result, users);
  if (!uses) return std::nullopt;
  const auto [zeroing, picked, moving, storing] = *uses;

  Array out = array_of(&operands.values);
  out.data = address_of(result);
  const auto [size, heads, tokens, sequences] = out.sizes;
  const StateRows rows{states->span().first, heads, size * operands.keys.ne[0] * int64_t{sizeof(float)}};
  const auto row_bytes = static_cast<std::size_t>(heads * rows.head_bytes);
  // The row at which each matrix of a view has `count` whole rows of `base`, or -1.
  const auto row_in = [&](const ggml_tensor& base, const ggml_tensor& view, int64_t count) {
    const bool has_rows =
        &base_of(view) == &base && view.type == GGML_TYPE_F32 && view.nb[1] == view.ne[0] * sizeof(float) &&
        view.ne[0] * view.ne[1] * sizeof(float) == count * row_bytes && view.view_offs % row_bytes == 0;
    return has_rows ? static_cast<int64_t>(view.view_offs / row_bytes) : -1;
  };

  const ggml_tensor& sources = is_scan ? base_of(*result.src[6]) : *state.src[1];
  const int64_t unpicked = is_scan ? 1 : 0;
  const int64_t others = sources.ne[0] - sequences;
  const int64_t first_row = row_in(table, *storing, sequences);
  const int64_t zeroed = zeroing != nullptr ? row_in(table, *zeroing, 1) : -1;
  if (table.nb[1] != row_bytes || first_row < 0 || !picks(picked, sources, unpicked) ||
      (picked != nullptr && picked->src[0]->data != table.data) || (is_scan && result.src[6]->data != sources.data) ||
      (zeroing != nullptr && (zeroing->op_params[0] != 0 || zeroed < 0)))
    return std::nullopt;
  if (moving == nullptr ? others != 0
                        : row_in(base_of(*moving->src[0]), *moving->src[0], others) != sequences - unpicked ||
                              row_in(table, *moving, others) != first_row + sequences)
    return std::nullopt;

  const std::size_t output_bytes = ggml_nelements(&operands.values) * sizeof(float);
  const auto reads_states = [&](const ggml_tensor* node) {
    return std::ranges::any_of(node->src, [&](const ggml_tensor* view) {
      return view != nullptr && &base_of(*view) == &result && view->view_offs + ggml_nbytes(view) > output_bytes;
    });
  };
  if (storing->ne[2] != std::min<int64_t>(tokens, result.op_params[0]) || storing->src[0]->view_offs != output_bytes ||
      !ggml_is_contiguous(storing->src[0]) || std::ranges::count_if(users[&result], reads_states) != 1)
    return std::nullopt;

  const std::span inputs = std::span(result.src).subspan(is_scan ? 1 : 0, 5);
  return RecurrentLayer{.states = states,
                        .sources = &sources,
                        .first_reader = is_scan ? &result : picked,
                        .result = &result,
                        .inputs = inputs,
                        .nodes = {zeroing, picked, &result, moving, storing},
                        .pick = {rows, array_of(&sources), first_row, zeroed, {}},
                        .recur = {is_scan ? Recur::Rule::kScan : Recur::Rule::kGatedDelta,
                                  rows,
                                  first_row,
                                  storing->ne[2],
                                  static_cast<int64_t>(storing->nb[2] / row_bytes),
                                  arrays_of(inputs, is_scan),
                                  out,
                                  {}}};
}

}  // namespace

std::vector<RecurrentLayer> find_recurrent_layers(const ggml_cgraph& graph) {
  std::vector<RecurrentLayer> layers;
  if (std::ranges::none_of(nodes_of(graph), is_recurrent)) return layers;
  Users users = find_users(graph);
  for (const ggml_tensor* const node : nodes_of(graph)) {
    if (std::optional<RecurrentLayer> layer = is_recurrent(node) ? match_layer(*node, users) : std::nullopt)
      layers.push_back(std::move(*layer));
  }
  return layers;
}

}  // namespace symfuse::llama
