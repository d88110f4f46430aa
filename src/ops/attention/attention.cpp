// Attention on ordinary arrays.

#include "symfuse/attention.h"

#include "base/errors.h"
#include "base/overlap.h"
#include "base/tensors.h"
#include "ops/attention/check.h"
#include "ops/attention/run.h"

namespace symfuse {

using namespace detail;

namespace {

void check_arrays(AttentionProblem& problem, const TensorView& out, const ConstTensorView& q, const ConstTensorView& k,
                  const ConstTensorView& v) {
  check_host_rows("q", q, 4);
  check_host_rows("k", k, 4);
  check_host_rows("v", v, 4);
  check_host_rows("out", out, 4);
  check_compute_float("k", k.dtype());
  check_compute_float("v", v.dtype());
  check_head_size("the size of a query", q.size(3));
  check_head_size("the size of a value", v.size(3));
  check_shape("k", k, {q.size(0), k.size(1), k.size(2), q.size(3)});
  check_shape("v", v, {q.size(0), k.size(1), k.size(2), v.size(3)});
  check_shape("out", out, {q.size(0), q.size(1), q.size(2), v.size(3)});
  check_apart({{"out", out}}, {{"k", k}, {"v", v}});
  problem.rules.format = {{kv_type_of(k.dtype()), k.size(3)}, {kv_type_of(v.dtype()), v.size(3)}};
  problem.q = q;
  problem.out = out;
  problem.sequences.assign(1, {Context(RowRange{0, k.size(2)}, nullptr, q.size(2)), {0, q.size(2)}});
}

/// Of the last position alone: to compare them all, every PE would have to read more than its share.
std::uint64_t sample_of(ThreadPool& pool, const ConstTensorView& array) {
  if (array.size(0) == 0 || array.size(2) == 0) return 0;
  const int64_t offset = (array.size(2) - 1) * array.stride(2) * size_of(array.dtype());
  return hash_of(pool, {static_cast<const std::byte*>(array.data()) + offset,
                        array.dtype(),
                        {array.size(0), array.size(1), array.size(3)},
                        {array.stride(0), array.stride(1), 1}});
}

}  // namespace

void attention(const Team& team, const TensorView& out, const ConstTensorView& q, const ConstTensorView& k,
               const ConstTensorView& v, const AttentionOptions& options) {
  const Subject subject{{}, q.rank() == 4 ? q.size(2) : 0};
  Collective::run(Group::of(team), "attention", subject, [&](Collective& call) {
    auto& buffers = call.state<AttentionBuffers>();
    call.open_alike(true, [&](Signature& signature) {
      check_arrays(buffers.problem, out, q, k, v);
      check_attention(buffers.problem, k.size(1), k.size(2), options);
      if (!call.compares()) return;
      ThreadPool& pool = call.job().pool();
      signature.add("k", std::span(k.shape()));
      compare_attention(call, signature, buffers.problem,
                        mix_hash(mix_hash(1, sample_of(pool, k)), sample_of(pool, v)));
    });
    run_attention(call, buffers, [&](int64_t kv_head) {
      const auto start = [&](const ConstTensorView& array) {
        return row_of(array, kv_head / k.size(1)) + kv_head % k.size(1) * array.stride(1) * size_of(array.dtype());
      };
      return KvRows{start(k), start(v), k.stride(2) * size_of(k.dtype()), v.stride(2) * size_of(v.dtype())};
    });
  });
}

}  // namespace symfuse
