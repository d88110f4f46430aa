#include "symfuse/route.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/tensors.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/topk/selector.h"
#include "ops/topk/check.h"
#include "ops/topk/executor.h"
#include "runtime/gpu/devices.h"

namespace symfuse {
namespace detail {
namespace {

/// Keeps a token whose scores are all zero from dividing by zero. DeepSeek-V3 adds the same.
constexpr float kSumGuard = 1e-20F;

/// NaN if the group has one, which ranks the group first as it does the expert.
float score_of_group(std::span<const float> scores, GroupScore kind) {
  float best = -std::numeric_limits<float>::infinity();
  float second = best;
  bool has_nan = false;
  for (const float score : scores) {
    second = std::max(second, std::min(best, score));
    best = std::max(best, score);
    has_nan |= std::isnan(score);
  }
  if (has_nan) return std::numeric_limits<float>::quiet_NaN();
  return kind == GroupScore::kMax ? best : best + second;
}

/// Routes tokens one at a time, in one thread's scratch memory.
class Gate {
 public:
  static int64_t scratch_bytes(int64_t experts) {
    return Selector::scratch_bytes(experts) + kArrays * array_bytes(experts);
  }

  Gate(const KernelTable& kernels, const RouteOptions& options, int64_t experts, std::byte* scratch)
      : kernels_(kernels),
        options_(options),
        experts_(experts),
        selector_(kernels, experts, scratch + kArrays * array_bytes(experts)),
        bias_(reinterpret_cast<float*>(scratch)),
        scores_(reinterpret_cast<float*>(scratch + array_bytes(experts))),
        biased_(reinterpret_cast<float*>(scratch + 2 * array_bytes(experts))),
        group_scores_(reinterpret_cast<float*>(scratch + 3 * array_bytes(experts))),
        weights_(reinterpret_cast<float*>(scratch + 4 * array_bytes(experts))),
        group_is_kept_(reinterpret_cast<bool*>(scratch + 5 * array_bytes(experts))) {
    const ConstTensorView& bias = options.bias;
    if (is_given(bias)) {
      for (int64_t i = 0; i < experts; ++i) bias_[i] = load_float(bias.data(), bias.dtype(), i * bias.stride(0));
    } else {
      std::fill_n(bias_, experts, 0.F);
    }
  }

  void score(const std::byte* logits, DType type) {
    const TopkKernels& kernels = topk_kernels(kernels_, experts_);
    kernels_for(kernels_, type).widen(scores_, logits, experts_);
    (options_.scoring == Scoring::kSoftmax ? kernels.softmax : kernels.sigmoid)(scores_, static_cast<int>(experts_));
    std::transform(scores_, scores_ + experts_, bias_, biased_, std::plus());
  }

  std::span<const int32_t> choose(int64_t k) {
    const ExpertGroups& groups = options_.groups;
    const int64_t size = experts_ / groups.count;
    const bool confined = groups.keep < groups.count;
    if (confined) choose_groups(size);
    const std::span<int32_t> keys = selector_.load(biased_, DType::kFloat32, experts_, 1, true);
    for (int64_t group = 0; confined && group < groups.count; ++group) {
      if (!group_is_kept_[group]) std::ranges::fill(keys.subspan(group * size, size), kLastKey);
    }
    return selector_.best(k);
  }

  void write_weights(std::byte* out, DType type, std::span<const int32_t> chosen) {
    float sum = 0;
    for (const int32_t expert : chosen) sum += scores_[expert];
    const float divisor = options_.renormalize ? sum + kSumGuard : 1;
    std::ranges::transform(chosen, weights_,
                           [&](int32_t expert) { return scores_[expert] / divisor * options_.scale; });
    kernels_for(kernels_, type).narrow(out, weights_, std::ssize(chosen));
  }

 private:
  static constexpr int64_t kArrays = 6;
  static int64_t array_bytes(int64_t experts) { return round_up(experts * int64_t{sizeof(float)}, kCacheLine); }

  void choose_groups(int64_t size) {
    const ExpertGroups& groups = options_.groups;
    for (int64_t group = 0; group < groups.count; ++group) {
      group_scores_[group] = score_of_group(std::span(biased_ + group * size, size), groups.score);
    }
    selector_.load(group_scores_, DType::kFloat32, groups.count, 1, true);
    std::fill_n(group_is_kept_, groups.count, false);
    for (const int32_t group : selector_.best(groups.keep)) group_is_kept_[group] = true;
  }

  const KernelTable& kernels_;
  const RouteOptions& options_;
  const int64_t experts_;
  Selector selector_;
  float* const bias_;
  float* const scores_;
  float* const biased_;
  float* const group_scores_;
  float* const weights_;
  bool* const group_is_kept_;
};

void write_ids(std::byte* out, DType type, std::span<const int32_t> chosen) {
  if (type == DType::kInt64) {
    std::ranges::copy(chosen, reinterpret_cast<int64_t*>(out));
  } else {
    std::ranges::copy(chosen, reinterpret_cast<int32_t*>(out));
  }
}

void route_on_gpu(const TensorView& ids, const TensorView& weights, const ConstTensorView& logits,
                  const RouteOptions& options) {
  const task::Route work{.ids = matrix_of(ids),
                         .weights = matrix_of(weights),
                         .logits = matrix_of(logits),
                         .bias = matrix_of(options.bias),
                         .tokens = logits.size(0),
                         .experts = static_cast<int>(logits.size(1)),
                         .k = static_cast<int>(ids.size(1)),
                         .groups = static_cast<int>(options.groups.count),
                         .kept_groups = static_cast<int>(options.groups.keep),
                         .by_top_two = options.groups.score == GroupScore::kTopTwoSum,
                         .softmax = options.scoring == Scoring::kSoftmax,
                         .renormalize = options.renormalize,
                         .scale = options.scale,
                         .sum_guard = kSumGuard};
  gpu_of(logits.device()).run(work, options.stream);
}

}  // namespace
}  // namespace detail

void route(const TensorView& expert_ids, const TensorView& expert_weights, const ConstTensorView& logits,
           std::int64_t k, const RouteOptions& options) {
  using namespace detail;
  as_operator("route", [&] {
    check_route(expert_ids, expert_weights, logits, k, options);
    const Executor executor(options.team);
    if (logits.size(0) == 0 || k == 0) return;
    if (!logits.device().is_cpu()) return route_on_gpu(expert_ids, expert_weights, logits, options);
    const int64_t experts = logits.size(1);
    executor.run(logits.size(0), experts, Gate::scratch_bytes(experts), [&](Range tokens, std::byte* scratch) {
      Gate gate(executor.kernels(), options, experts, scratch);
      for (int64_t token = tokens.first; token < tokens.end(); ++token) {
        gate.score(row_of(logits, token), logits.dtype());
        const std::span<const int32_t> chosen = gate.choose(k);
        write_ids(row_of(expert_ids, token), expert_ids.dtype(), chosen);
        gate.write_weights(row_of(expert_weights, token), expert_weights.dtype(), chosen);
      }
    });
  });
}

}  // namespace symfuse
