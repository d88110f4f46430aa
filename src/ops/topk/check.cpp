#include "ops/topk/check.h"

#include <cmath>

#include "base/overlap.h"
#include "base/tensors.h"
#include "kernels/cpu/topk/table.h"
#include "runtime/gpu/devices.h"

namespace symfuse::detail {
namespace {

void check_output(std::string_view name, const ConstTensorView& view, int64_t rows, int64_t k) {
  check_shape(name, view, {rows, k});
  check_rows_contiguous(name, view);
}

void check_indices(DType type, int64_t cols, const ConstTensorView& labels) {
  require(type == DType::kInt32 || type == DType::kUInt32 || type == DType::kInt64,
          "indices is {}, expected int32, uint32 or int64", name_of(type));
  if (is_given(labels)) {
    check_shape("labels", labels, {cols});
    check_dtype("labels", labels, type);
    return;
  }
  const int64_t largest = type == DType::kInt64 ? INT64_MAX : type == DType::kUInt32 ? UINT32_MAX : int64_t{INT32_MAX};
  require(cols - 1 <= largest, "indices is {}, which cannot number {} columns; use int64", name_of(type), cols);
}

void check_groups(const ExpertGroups& groups, int64_t experts, int64_t k) {
  require(groups.count >= 1 && experts % groups.count == 0, "groups.count is {}, expected a divisor of the {} experts",
          groups.count, experts);
  require(groups.keep >= 1 && groups.keep <= groups.count, "groups.keep is {}, expected 1 to {}", groups.keep,
          groups.count);
  require(groups.score == GroupScore::kTopTwoSum || groups.score == GroupScore::kMax, "{} is not a group score",
          static_cast<int>(groups.score));
  const int64_t size = experts / groups.count;
  require(groups.keep == groups.count || groups.score != GroupScore::kTopTwoSum || size >= 2,
          "a group has 1 expert, so it cannot be ranked by its best two");
  require(k <= groups.keep * size, "k is {}, but the groups that a token keeps have only {} experts", k,
          groups.keep * size);
}

}  // namespace

void check_topk(const TensorView& values, const TensorView& indices, const ConstTensorView& scores, int64_t k,
                const TopkOptions& options) {
  check_view("scores", scores, 2);
  check_compute_float("scores", scores.dtype());
  require(k >= 0 && k <= scores.size(1), "k is {}, expected 0 to {}, the length of a row", k, scores.size(1));
  check_output("values", values, scores.size(0), k);
  check_dtype("values", values, scores.dtype());
  check_output("indices", indices, scores.size(0), k);
  check_indices(indices.dtype(), scores.size(1), options.labels);
  check_apart({{"values", values}, {"indices", indices}}, {{"scores", scores}, {"labels", options.labels}});
  const Device device = scores.device();
  require(device.is_cpu() || scores.size(1) <= task::Topk::kMaxColumns,
          "scores has {} columns, and a GPU takes up to {}", scores.size(1), task::Topk::kMaxColumns);
  check_resident("scores", scores, device);
  check_resident("values", values, device);
  check_resident("indices", indices, device);
  check_resident("labels", options.labels, device);
}

void check_route(const TensorView& expert_ids, const TensorView& expert_weights, const ConstTensorView& logits,
                 int64_t k, const RouteOptions& options) {
  check_view("logits", logits, 2);
  check_compute_float("logits", logits.dtype());
  check_rows_contiguous("logits", logits);
  const int64_t experts = logits.size(1);
  require(experts >= 1 && experts <= kMaxKeys, "logits has {} experts, expected 1 to {}", experts, kMaxKeys);
  require(k >= 0 && k <= experts, "k is {}, expected 0 to {}, the number of experts", k, experts);
  check_output("expert_ids", expert_ids, logits.size(0), k);
  require(expert_ids.dtype() == DType::kInt32 || expert_ids.dtype() == DType::kInt64,
          "expert_ids is {}, expected int32 or int64", name_of(expert_ids.dtype()));
  check_output("expert_weights", expert_weights, logits.size(0), k);
  check_compute_float("expert_weights", expert_weights.dtype());
  require(options.scoring == Scoring::kSoftmax || options.scoring == Scoring::kSigmoid, "{} is not a scoring function",
          static_cast<int>(options.scoring));
  if (is_given(options.bias)) {
    check_shape("bias", options.bias, {experts});
    check_compute_float("bias", options.bias.dtype());
  }
  check_apart({{"expert_ids", expert_ids}, {"expert_weights", expert_weights}},
              {{"logits", logits}, {"bias", options.bias}});
  check_groups(options.groups, experts, k);
  require(std::isfinite(options.scale), "scale is {}, expected a finite number", options.scale);
  static_assert(kMaxKeys <= task::Route::kMaxExperts);
  check_resident("logits", logits, logits.device());
  check_resident("expert_ids", expert_ids, logits.device());
  check_resident("expert_weights", expert_weights, logits.device());
  check_resident("bias", options.bias, logits.device());
}

}  // namespace symfuse::detail
