// The collectives that reduce. One PE computes each element, or all compute it alike, from the terms in PE order.

#include <array>

#include "collectives/arguments.h"
#include "collectives/copies.h"

namespace symfuse {
namespace detail {
namespace {

/// Up to this much reading, every PE reduces everything: that saves the second round of waiting.
constexpr int64_t kOneStepBytes = 8 * kKiB;

/// What reduces the stretches of a flow, whose pieces for this PE are as long as `out`, into it.
auto reducer(Collective& call, std::span<std::byte> out, DType type, ReduceOp op) {
  const Reduce kernel = call.job().kernels().reduce.by_type[static_cast<int>(type)].by_op[static_cast<int>(op)];
  return [=](int64_t offset, std::span<const std::span<const std::byte>> parts) {
    if (parts[0].empty()) return;
    std::array<const std::byte*, kMaxPes> terms;
    for (std::size_t rank = 0; rank < parts.size(); ++rank) terms[rank] = parts[rank].data();
    kernel(&out[offset], terms.data(), std::ssize(parts), std::ssize(parts[0]) / size_of(type));
  };
}

void describe(Signature& signature, std::span<const std::byte> input, DType type, ReduceOp op) {
  signature.add("dtype", name_of(type)).add("count", std::ssize(input) / size_of(type)).add("op", name_of(op));
}

}  // namespace
}  // namespace detail

using namespace detail;

void Team::reduce_scatter(const TensorView& out, const ConstTensorView& in, const ReduceScatterOptions& options) const {
  Collective::run(group(), "reduce_scatter", [&](Collective& call) {
    auto& buffers = call.state<CollectiveBuffers>();
    Parts& parts = buffers.sent;
    Gatherer gatherer(call);
    std::span<std::byte> result;
    call.open([&](Signature& signature) {
      const std::span input = flat_input("in", in);
      result = flat_output(out, in.dtype());
      parts.assign("in", std::ssize(input), in.dtype(), options.counts, call.size());
      const Range mine = parts[call.rank()];
      check_length("out", std::ssize(result), mine.count, in.dtype());
      describe(signature, input, in.dtype(), options.op);
      signature.add("counts", options.counts);
      gatherer.offer(signature, buffers.separate(input, result, result.data() == input.data() + mine.first),
                     std::ssize(input), false);
    });
    gatherer.learn_offers();
    const auto part = [&](int /*source*/, int reader) { return parts[reader]; };
    gatherer.run({part, parts.longest(), false}, reducer(call, result, in.dtype(), options.op));
  });
}

void Team::all_reduce(const TensorView& out, const ConstTensorView& in, const ReduceOptions& options) const {
  Collective::run(group(), "all_reduce", [&](Collective& call) {
    Gatherer gatherer(call);
    std::span<std::byte> result;
    bool one_step = false;
    call.open([&](Signature& signature) {
      const std::span input = flat_input("in", in);
      result = flat_output(out, in.dtype());
      check_length("out", std::ssize(result), std::ssize(input), in.dtype());
      describe(signature, input, in.dtype(), options.op);
      one_step = std::ssize(input) <= std::max(kOneStepBytes / call.size(), Mailbox::kMaxPayload);
      const bool in_place = input.data() == result.data();
      gatherer.offer(signature, call.state<CollectiveBuffers>().separate(input, result, in_place), std::ssize(input),
                     in_place && one_step);
    });
    gatherer.learn_offers();
    const int64_t bytes = std::ssize(result);
    if (one_step) {
      const auto whole = [&](int /*source*/, int /*reader*/) { return Range{0, bytes}; };
      return gatherer.run({whole, bytes, true}, reducer(call, result, in.dtype(), options.op));
    }

    // A reduce-scatter and then an all-gather, which together move what a ring would.
    const int64_t longest = round_up(ceil_div(bytes, call.size()), kCacheLine);
    const auto share = [&](int rank) { return Range{0, bytes}.part(rank * longest, longest); };
    const std::span mine = result.subspan(share(call.rank()).first, share(call.rank()).count);
    const auto readers_share = [&](int /*source*/, int reader) { return share(reader); };
    const auto reduce = reducer(call, mine, in.dtype(), options.op);
    if (gatherer.is_staged()) return gatherer.run_and_answer({readers_share, longest, false}, reduce, result);
    gatherer.run({readers_share, longest, false}, reduce);
    gatherer.offer_next(mine);
    const auto sources_share = [&](int source, int /*reader*/) { return Range{0, share(source).count}; };
    gather_into(gatherer, {sources_share, longest, true}, result, [&](int source) { return share(source).first; });
  });
}

void Team::reduce(const TensorView& out, const ConstTensorView& in, int root, const ReduceOptions& options) const {
  Collective::run(group(), "reduce", [&](Collective& call) {
    Gatherer gatherer(call);
    std::span<const std::byte> input;
    std::span<std::byte> result;
    call.open([&](Signature& signature) {
      input = flat_input("in", in);
      check_root(root, call.size());
      if (call.rank() == root) {
        result = flat_output(out, in.dtype());
        check_length("out", std::ssize(result), std::ssize(input), in.dtype());
      }
      describe(signature, input, in.dtype(), options.op);
      signature.add("root", root);
      gatherer.offer(signature, call.state<CollectiveBuffers>().separate(input, result, input.data() == result.data()),
                     std::ssize(input), false);
    });
    gatherer.learn_offers();
    const auto to_root = [&](int /*source*/, int reader) { return Range{0, reader == root ? std::ssize(input) : 0}; };
    gatherer.run({to_root, std::ssize(input), false}, reducer(call, result, in.dtype(), options.op));
  });
}

}  // namespace symfuse
