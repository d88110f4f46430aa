#include "symfuse/recurrent.h"

#include <algorithm>
#include <cmath>

#include "base/errors.h"
#include "base/overlap.h"
#include "base/tensors.h"
#include "ops/attention/check.h"
#include "runtime/group.h"
#include "symfuse/limits.h"

namespace symfuse {

using namespace detail;

namespace {

/// A task keeps a block of the state in L1 while a run of tokens passes over it.
constexpr int64_t kStateBlockBytes = 16 * kKiB;
constexpr int64_t kTokensInARun = 16;

using Named = std::pair<std::string_view, ConstTensorView>;

void check_floats(std::initializer_list<Named> arrays, int rank) {
  for (const auto& [name, view] : arrays) {
    check_device(name, view, {});
    check_host_rows(name, view, rank);
    check_dtype(name, view, DType::kFloat32);
  }
}

/// A token adds the outer product of its `values` and its `keys` to the state.
void check_state(const TensorView& out, const TensorView& state, const Named& named_values, const Named& named_keys) {
  const ConstTensorView& values = named_values.second;
  const auto& [name, keys] = named_keys;
  check_head_size("the number of the state's columns", keys.size(3));
  require(keys.size(2) > 0 && values.size(2) % keys.size(2) == 0,
          "{} has {} heads, expected a multiple of the {} of {}", named_values.first, values.size(2), keys.size(2),
          name);
  check_shape(name, keys, {values.size(0), values.size(1), keys.size(2), keys.size(3)});
  check_shape("out", out, values.shape());
  check_shape("state", state, {values.size(0), values.size(2), values.size(3), keys.size(3)});
  require(state.size(2) <= 1 || state.stride(2) == state.size(3),
          "the rows of state lie {} apart, and its matrices must be contiguous", state.stride(2));
}

template <class Void>
auto* floats_at(const BasicTensorView<Void>& view, int64_t i0, int64_t i1, int64_t i2) {
  using Float = std::conditional_t<std::is_const_v<Void>, const float, float>;
  return static_cast<Float*>(view.data()) + i0 * view.stride(0) + i1 * view.stride(1) + i2 * view.stride(2);
}

/// Writes exp(factor * log) for each of `count` logs. A single one stands for all `columns`.
void write_decays(float* decays, int64_t columns, const float* logs, int64_t count, float factor) {
  std::transform(logs, logs + count, decays, [=](float log) { return std::exp(factor * log); });
  std::fill(decays + count, decays + columns, decays[0]);
}

/// From 20 on, it is x to the last bit.
float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

struct Recurrence {
  const char* name;
  UpdateState update;
  /// `decays` is room for the token's.
  FunctionRef<StateToken(int64_t sequence, int64_t token, int64_t head, float* decays)> describe;
};

/// Some `rows` of one head's state, through all tokens.
void run_head(const Recurrence& layer, const TensorView& state, int64_t all_tokens, int64_t sequence, int64_t head,
              Range rows, float* decays) {
  const int64_t columns = state.size(3);
  const int64_t rows_in_a_block = std::max<int64_t>(kStateBlockBytes / 4 / columns / 4 * 4, 4);
  std::array<StateToken, kTokensInARun> run;
  for (int64_t first = 0; first < all_tokens; first += kTokensInARun) {
    const std::span tokens = std::span(run).first(std::min(kTokensInARun, all_tokens - first));
    for (int64_t i = 0; i < std::ssize(tokens); ++i)
      tokens[i] = layer.describe(sequence, first + i, head, decays + i * columns);
    for (int64_t done = 0; done < rows.count; done += rows_in_a_block) {
      const Range block = rows.part(done, rows_in_a_block);
      for (const StateToken& token : tokens)
        layer.update(floats_at(state, sequence, head, 0), block.first, block.end(), token);
    }
  }
}

void run_layer(Job& job, const Recurrence& layer, const TensorView& out, const TensorView& state,
               const RecurrentOptions& options) {
  const RowRange heads = options.heads.value_or(RowRange{0, out.size(2)});
  require(heads.first >= 0 && heads.count >= 0 && heads.count <= out.size(2) - heads.first,
          "heads are {} from {} on, and there are {}", heads.count, heads.first, out.size(2));
  const int64_t matrices = out.size(0) * heads.count;
  if (matrices == 0) return;

  // A head falls into parts only where the threads would otherwise have too few tasks each.
  constexpr int64_t kRowsInALine = kCacheLine / 4;
  const auto parts = static_cast<int>(
      std::min(ceil_div(int64_t{4} * job.pool().threads(), matrices), ceil_div(out.size(3), kRowsInALine)));
  job.pool().parallel_ranges(matrices * parts, 1, [&](Range tasks, std::byte* scratch) {
    const Traced traced({job.trace()}, Activity::kCompute, layer.name);
    for (int64_t task = tasks.first; task < tasks.end(); ++task) {
      const int64_t matrix = task / parts;
      run_head(layer, state, out.size(1), matrix / heads.count, heads.first + matrix % heads.count,
               aligned_part(out.size(3), parts, static_cast<int>(task % parts), kRowsInALine),
               reinterpret_cast<float*>(scratch));
    }
  });
}

}  // namespace

void gated_delta(const Team& team, const TensorView& out, const TensorView& state, const DeltaInputs& inputs,
                 const RecurrentOptions& options) {
  Job& job = Group::of(team).job();
  job.check_usable();
  const auto& [q, k, v, log_decay, beta] = inputs;
  check_floats({{"out", out}, {"state", state}, {"q", q}, {"k", k}, {"v", v}, {"log_decay", log_decay}, {"beta", beta}},
               4);
  check_state(out, state, {"v", v}, {"k", k});
  check_shape("q", q, k.shape());
  check_shape("log_decay", log_decay, {v.size(0), v.size(1), v.size(2), log_decay.size(3) == 1 ? 1 : k.size(3)});
  check_shape("beta", beta, {v.size(0), v.size(1), v.size(2), 1});
  check_apart({{"out", out}, {"state", state}},
              {{"q", q}, {"k", k}, {"v", v}, {"log_decay", log_decay}, {"beta", beta}});

  const int64_t columns = state.size(3);
  const float scale = 1 / std::sqrt(static_cast<float>(columns));
  const auto describe = [&](int64_t sequence, int64_t token, int64_t head, float* decays) {
    const auto of = [&](const auto& view) { return floats_at(view, sequence, token, head % view.size(2)); };
    write_decays(decays, columns, of(inputs.log_decay), inputs.log_decay.size(3), 1);
    return StateToken{of(inputs.q), of(inputs.k), of(inputs.v), decays, of(out), columns, *of(inputs.beta), scale};
  };
  run_layer(job, {"gated delta", job.kernels().delta_rule, describe}, out, state, options);
}

void selective_scan(const Team& team, const TensorView& out, const TensorView& state, const ScanInputs& inputs,
                    const RecurrentOptions& options) {
  Job& job = Group::of(team).job();
  job.check_usable();
  const auto& [x, dt, a, b, c] = inputs;
  check_floats({{"out", out}, {"state", state}, {"x", x}, {"dt", dt}, {"b", b}, {"c", c}}, 4);
  check_floats({{"a", a}}, 2);
  check_state(out, state, {"x", x}, {"b", b});
  check_shape("c", c, b.shape());
  check_shape("dt", dt, {x.size(0), x.size(1), x.size(2), 1});
  check_shape("a", a, {x.size(2), a.size(1) == 1 ? 1 : b.size(3)});
  check_apart({{"out", out}, {"state", state}}, {{"x", x}, {"dt", dt}, {"a", a}, {"b", b}, {"c", c}});

  const int64_t columns = state.size(3);
  const int64_t heads_in_a_group = x.size(2) / b.size(2);
  const auto describe = [&](int64_t sequence, int64_t token, int64_t head, float* decays) {
    const auto of_head = [&](const auto& view) { return floats_at(view, sequence, token, head); };
    const auto of_group = [&](const auto& view) { return floats_at(view, sequence, token, head / heads_in_a_group); };
    const float step = softplus(*of_head(inputs.dt));
    const float* const rates = static_cast<const float*>(inputs.a.data()) + head * inputs.a.stride(0);
    write_decays(decays, columns, rates, inputs.a.size(1), step);
    return StateToken{
        of_group(inputs.c), of_group(inputs.b), of_head(inputs.x), decays, of_head(out), columns, step, 1};
  };
  run_layer(job, {"selective scan", job.kernels().scan, describe}, out, state, options);
}

}  // namespace symfuse
