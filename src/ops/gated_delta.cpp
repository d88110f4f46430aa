#include "symfuse/gated_delta.h"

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

void check_delta(const TensorView& out, const TensorView& state, const DeltaInputs& inputs) {
  const auto& [q, k, v, log_decay, beta] = inputs;
  using Named = std::pair<std::string_view, ConstTensorView>;
  for (const auto& [name, view] : {Named{"out", out}, Named{"state", state}, Named{"q", q}, Named{"k", k},
                                   Named{"v", v}, Named{"log_decay", log_decay}, Named{"beta", beta}}) {
    check_device(name, view, {});
    check_host_rows(name, view, 4);
    check_dtype(name, view, DType::kFloat32);
  }
  const int64_t sequences = v.size(0);
  const int64_t tokens = v.size(1);
  const int64_t heads = v.size(2);
  check_head_size("the size of a key", k.size(3));
  require(k.size(2) > 0 && heads % k.size(2) == 0, "v has {} heads, expected a multiple of the {} of k", heads,
          k.size(2));
  check_shape("k", k, {sequences, tokens, k.size(2), k.size(3)});
  check_shape("q", q, k.shape());
  check_shape("log_decay", log_decay, {sequences, tokens, heads, log_decay.size(3) == 1 ? 1 : k.size(3)});
  check_shape("beta", beta, {sequences, tokens, heads, 1});
  check_shape("out", out, v.shape());
  check_shape("state", state, {sequences, heads, v.size(3), k.size(3)});
  require(state.size(2) <= 1 || state.stride(2) == state.size(3),
          "the rows of state lie {} apart, and its matrices must be contiguous", state.stride(2));
  check_apart({{"out", out}, {"state", state}},
              {{"q", q}, {"k", k}, {"v", v}, {"log_decay", log_decay}, {"beta", beta}});
}

template <class Void>
auto* floats_at(const BasicTensorView<Void>& view, int64_t i0, int64_t i1, int64_t i2) {
  using Float = std::conditional_t<std::is_const_v<Void>, const float, float>;
  return static_cast<Float*>(view.data()) + i0 * view.stride(0) + i1 * view.stride(1) + i2 * view.stride(2);
}

/// Some `rows` of one head's state, through all tokens.
void run_head(const KernelTable& table, const TensorView& out, const TensorView& state, const DeltaInputs& inputs,
              int64_t sequence, int64_t head, Range rows, float* decays) {
  const auto& [q, k, v, log_decay, beta] = inputs;
  const int64_t size = k.size(3);
  const int64_t rows_in_a_block = std::max<int64_t>(kStateBlockBytes / 4 / size / 4 * 4, 4);
  std::array<DeltaToken, kTokensInARun> run;
  for (int64_t first = 0; first < v.size(1); first += kTokensInARun) {
    const std::span tokens = std::span(run).first(std::min(kTokensInARun, v.size(1) - first));
    for (int64_t i = 0; i < std::ssize(tokens); ++i) {
      const auto of = [&](const auto& view) { return floats_at(view, sequence, first + i, head % view.size(2)); };
      float* const own = decays + i * size;
      std::transform(of(log_decay), of(log_decay) + log_decay.size(3), own, [](float log) { return std::exp(log); });
      std::fill(own + log_decay.size(3), own + size, own[0]);
      tokens[i] = {of(q), of(k), of(v), own, of(out), size, *of(beta), 1 / std::sqrt(static_cast<float>(size))};
    }
    for (int64_t done = 0; done < rows.count; done += rows_in_a_block) {
      const Range block = rows.part(done, rows_in_a_block);
      for (const DeltaToken& token : tokens)
        table.delta_rule(floats_at(state, sequence, head, 0), block.first, block.end(), token);
    }
  }
}

}  // namespace

void gated_delta(const Team& team, const TensorView& out, const TensorView& state, const DeltaInputs& inputs,
                 const DeltaOptions& options) {
  Job& job = Group::of(team).job();
  job.check_usable();
  check_delta(out, state, inputs);
  const RowRange heads = options.heads.value_or(RowRange{0, out.size(2)});
  require(heads.first >= 0 && heads.count >= 0 && heads.count <= out.size(2) - heads.first,
          "heads are {} from {} on, and there are {}", heads.count, heads.first, out.size(2));
  const int64_t matrices = out.size(0) * heads.count;
  if (matrices == 0) return;

  // A head falls into parts only where the threads would otherwise have too few tasks each.
  constexpr int64_t kRowsInALine = kCacheLine / 4;
  const auto parts = static_cast<int>(
      std::min(ceil_div(int64_t{4} * job.pool().threads(), matrices), ceil_div(out.size(3), kRowsInALine)));
  job.pool().parallel_for(matrices * parts, [&](int64_t task, std::byte* scratch) {
    const Traced traced({job.trace()}, Activity::kCompute, "gated delta");
    const int64_t matrix = task / parts;
    run_head(job.kernels(), out, state, inputs, matrix / heads.count, heads.first + matrix % heads.count,
             aligned_part(out.size(3), parts, static_cast<int>(task % parts), kRowsInALine),
             reinterpret_cast<float*>(scratch));
  });
}

}  // namespace symfuse
