#include "ops/attention/check.h"

#include <atomic>
#include <bit>
#include <cmath>
#include <numbers>

#include "base/errors.h"
#include "base/overlap.h"
#include "base/tensors.h"
#include "symfuse/limits.h"

namespace symfuse::detail {
namespace {

void check_on_cpu(std::string_view name, const ConstTensorView& view) {
  require(view.device().is_cpu(), "{} is on {}, and attention runs only on CPUs", name, to_string(view.device()));
}

/// A sink may be minus infinity, which is none.
void read_by_head(std::vector<float>& values, std::string_view name, const ConstTensorView& view, int64_t heads) {
  values.clear();
  if (!is_given(view)) return;
  check_on_cpu(name, view);
  check_shape(name, view, {heads});
  check_compute_float(name, view.dtype());
  for (int64_t head = 0; head < heads; ++head) {
    const float value = load_float(view.data(), view.dtype(), head * view.stride(0));
    require(std::isfinite(value) || (name == "sinks" && value < 0), "{}[{}] is {}, expected a finite number", name,
            head, value);
    values.push_back(value * std::numbers::log2e_v<float>);
  }
}

/// The mask with the four axes of `q`.
ConstTensorView broadcast_mask(const ConstTensorView& mask, const ConstTensorView& q, int64_t longest) {
  if (!is_given(mask)) return {};
  check_host_rows("mask", mask, std::clamp(mask.rank(), 1, 4));
  require(is_compute_float(mask.dtype()) || mask.dtype() == DType::kUInt8,
          "mask is {}, expected fp32, fp16, bf16 or uint8", name_of(mask.dtype()));
  const Dims shape{q.size(0), q.size(1), q.size(2), longest};
  Dims strides{0, 0, 0, 1};
  for (int axis = 4 - mask.rank(), own = 0; axis < 4; ++axis, ++own) {
    require(mask.size(own) == shape[axis] || (axis < 3 && mask.size(own) == 1),
            "mask has shape {}, expected {}, where all axes but the last may be 1 or missing", to_string(mask.shape()),
            to_string(shape));
    if (mask.size(own) > 1) strides[axis] = mask.stride(own);
  }
  return {mask.data(), mask.dtype(), shape, strides};
}

std::uint64_t hash_of_floats(std::span<const float> values) { return hash_of(std::as_bytes(values)) + values.size(); }

}  // namespace

void check_head_size(std::string_view name, int64_t size) {
  require(size >= 1 && size <= kMaxHeadSize, "{} is {}, expected 1 to {}", name, size, kMaxHeadSize);
}

void check_host_rows(std::string_view name, const ConstTensorView& view, int rank) {
  check_on_cpu(name, view);
  check_view(name, view, rank);
  require(view.stride(rank - 1) == 1 || view.size(rank - 1) == 1 || std::ranges::count(view.shape(), 0) > 0,
          "{} has a stride of {} along its last axis, which must be contiguous", name, view.stride(rank - 1));
}

void check_attention(AttentionProblem& problem, int64_t kv_heads, int64_t longest, const AttentionOptions& options) {
  const int64_t heads = problem.q.size(1);
  check_compute_float("q", problem.q.dtype());
  check_compute_float("out", problem.out.dtype());
  require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0,
          "q has {} heads, expected a positive multiple of the {} KV heads", heads, kv_heads);
  require(std::max(longest, problem.tokens()) <= kMaxPositions,
          "there are {} queries and {} positions, expected at most {}", problem.tokens(), longest, kMaxPositions);

  AttentionRules& rules = problem.rules;
  rules.group = heads / kv_heads;
  rules.causal = options.causal;
  rules.window = std::min(options.window.value_or(2 * kMaxPositions), 2 * kMaxPositions);
  rules.scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(rules.format.keys.size)));
  rules.soft_cap = options.soft_cap.value_or(0);
  require(rules.window >= 1, "window is {}, expected at least 1", rules.window);
  require(std::isfinite(rules.scale), "scale is {}, expected a finite number", rules.scale);
  require(!options.soft_cap || (rules.soft_cap >= 1e-30F && rules.soft_cap <= 1e30F),
          "soft_cap is {}, expected 1e-30 to 1e30", rules.soft_cap);

  read_by_head(problem.slopes, "slopes", options.slopes, heads);
  read_by_head(problem.sinks, "sinks", options.sinks, heads);
  problem.mask = broadcast_mask(options.mask, problem.q, longest);
  check_apart({{"out", problem.out}},
              {{"q", problem.q}, {"mask", options.mask}, {"slopes", options.slopes}, {"sinks", options.sinks}});
}

void compare_attention(Collective& call, Signature& signature, const AttentionProblem& problem, std::uint64_t keys) {
  const AttentionRules& rules = problem.rules;
  std::uint64_t options = mix_hash(mix_hash(1, hash_of_floats(problem.slopes)), hash_of_floats(problem.sinks));
  for (const std::uint64_t value : {std::uint64_t{rules.causal}, static_cast<std::uint64_t>(rules.window)})
    options = mix_hash(options, value);
  for (const float value : {rules.scale, rules.soft_cap})
    options = mix_hash(options, std::bit_cast<std::uint32_t>(value));
  ThreadPool& pool = call.job().pool();
  if (is_given(problem.mask)) options = mix_hash(options, hash_of(pool, problem.mask));
  signature.add("out", std::span(problem.out.shape())).add("out's type", name_of(problem.out.dtype()));
  signature.add("hash of q", static_cast<int64_t>(hash_of(pool, problem.q) >> 1));
  signature.add("hash of the context", static_cast<int64_t>(keys >> 1));
  signature.add("hash of the options", static_cast<int64_t>(options >> 1));
}

std::uint64_t hash_of(ThreadPool& pool, const ConstTensorView& view) {
  const int last = view.rank() - 1;
  const int64_t size = size_of(view.dtype());
  const auto bytes = static_cast<std::size_t>(view.size(last) * size);
  if (std::ranges::count(view.shape(), 0) > 0) return 0;
  int64_t rows = 1;
  for (int axis = 0; axis < last; ++axis) rows *= view.stride(axis) == 0 ? 1 : view.size(axis);
  std::atomic<std::uint64_t> hash = 0;
  pool.parallel_ranges(rows, 64 * kKiB / static_cast<int64_t>(bytes), [&](Range some, std::byte* /*scratch*/) {
    std::uint64_t sum = 0;
    for (int64_t row = some.first; row < some.end(); ++row) {
      const auto* data = static_cast<const std::byte*>(view.data());
      // A row counts 2 i + 1 times for its index i on each axis. Those add up to the square of the axis' length, so an
      // axis that repeats is read once, and gives the hash that it would if it were written out.
      std::uint64_t weight = 1;
      int64_t rest = row;
      for (int axis = last - 1; axis >= 0; --axis) {
        const int64_t length = view.size(axis);
        if (view.stride(axis) == 0) {
          weight *= length * length;
          continue;
        }
        weight *= 2 * (rest % length) + 1;
        data += rest % length * view.stride(axis) * size;
        rest /= length;
      }
      sum += weight * hash_of({data, bytes});
    }
    hash += sum;
  });
  return hash;
}

/// A run takes no time, and has the hash of the same numbers in a list.
std::uint64_t hash_of(Indices indices) {
  std::uint64_t hash = indices.size() > 0 ? mix_hash(indices.size() << 32, indices[0]) : 0;
  for (int64_t i = 1; !indices.is_run() && i < indices.size(); ++i) {
    if (indices[i] != indices[i - 1] + 1) hash += mix_hash(i << 32, indices[i]);
  }
  return hash;
}

}  // namespace symfuse::detail
