// Top-k and the gate.

#include "array.h"
#include "team.h"

namespace symfuse::python {
namespace {

std::optional<Team> lender(const TeamHandle* team) {
  return team != nullptr ? std::optional(team->team) : std::nullopt;
}

/// The shape of `scores`, with `k` in each row.
Dims best_shape(Array& scores, nb::handle k) {
  const int64_t columns = scores.matrix().size(1);
  const int64_t best = integer("k", k);
  if (best < 0 || best > columns) reject("k", k, fmt::format("0 to {}, the length of a row", columns));
  return with_last(scores.view().shape(), best);
}

nb::tuple select(const TeamHandle* team, nb::handle x, nb::handle k, nb::handle largest, nb::handle labels) {
  Array scores("x", x);
  const Array names = Array::optional("labels", labels);
  const TopkOptions options{
      .largest = boolean("largest", largest), .labels = names.view(), .team = lender(team), .stream = scores.stream()};
  const Dims shape = best_shape(scores, k);
  Array values = scores.result(nb::none(), shape);
  Array indices = scores.result(nb::none(), shape, labels.is_none() ? DType::kInt64 : names.view().dtype());
  const TensorView views[] = {values.rows(), indices.rows(), scores.matrix()};
  unlocked([&] { topk(views[0], views[1], views[2], views[0].size(1), options); });
  return nb::make_tuple(values.finish(), indices.finish());
}

nb::tuple gate(const TeamHandle* team, nb::handle logits, nb::handle k, nb::handle scoring, nb::handle bias,
               nb::handle groups, nb::handle keep_groups, nb::handle group_score, nb::handle renormalize,
               nb::handle scale) {
  Array scores("logits", logits);
  Array correction = Array::optional("bias", bias, Array::kWeight);
  const RouteOptions options{
      .scoring = choice<Scoring>("scoring", scoring, {"softmax", "sigmoid"}),
      .bias = correction.flat(),
      .groups = {.count = integer("groups", groups),
                 .keep = integer("keep_groups", keep_groups),
                 .score = choice<GroupScore>("group_score", group_score, {"top_two_sum", "max"})},
      .renormalize = boolean("renormalize", renormalize),
      .scale = static_cast<float>(real("scale", scale)),
      .team = lender(team),
      .stream = scores.stream()};
  const Dims shape = best_shape(scores, k);
  Array ids = scores.result(nb::none(), shape, DType::kInt64);
  Array weights = scores.result(nb::none(), shape, DType::kFloat32);
  const TensorView views[] = {ids.rows(), weights.rows(), scores.rows()};
  unlocked([&] { route(views[0], views[1], views[2], views[0].size(1), options); });
  return nb::make_tuple(ids.finish(), weights.finish());
}

}  // namespace

void bind_topk(nb::module_& module) {
  define(module, "topk", select);
  define(module, "route", gate);
}

}  // namespace symfuse::python
