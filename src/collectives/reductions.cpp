// The collectives that reduce. One PE computes each element, or all compute it alike, from the terms in PE order.

#include <algorithm>

#include "collectives/arguments.h"
#include "collectives/cpu_mover.h"

namespace symfuse {
namespace detail {
namespace {

void describe(Signature& signature, std::span<const std::byte> input, DType type, const auto& options) {
  signature.add("dtype", name_of(type)).add("count", std::ssize(input) / size_of(type)).add("op", name_of(options.op));
  signature.add("row_shape", options.row_shape);
}

}  // namespace
}  // namespace detail

using namespace detail;

void Team::reduce_scatter(const TensorView& out, const ConstTensorView& in, const ReduceScatterOptions& options) const {
  run_with_mover(group(), "reduce_scatter", in.device(), options.stream, [&](Collective& call, auto& mover) {
    auto& buffers = call.state<CollectiveBuffers>();
    Parts& parts = buffers.sent;
    const auto part = [&](int reader) { return parts[reader]; };
    std::span<std::byte> result;
    call.open([&](Signature& signature) {
      const std::span input = mover.input("in", in);
      result = mover.output(out, in.dtype());
      parts.assign("in", std::ssize(input), in.dtype(), options.counts, call.size());
      const Range mine = parts[call.rank()];
      check_length("out", std::ssize(result), mine.count, in.dtype());
      describe(signature, input, in.dtype(), options);
      signature.add("counts", options.counts);
      const bool in_place = result.data() == input.data() + mine.first;
      mover.offer(signature, {.input = input,
                              .out = result,
                              .in_place = in_place,
                              .longest = std::ssize(input),
                              .fate = in_place ? Fate::kReduced : Fate::kKept,
                              .division = Division{part, parts.longest()}});
    });
    mover.learn_offers();
    const auto piece = [&](int /*source*/, int reader) { return part(reader); };
    mover.reduce({piece, parts.longest(), false}, result, in.dtype(), options.op);
  });
}

void Team::all_reduce(const TensorView& out, const ConstTensorView& in, const ReduceOptions& options) const {
  run_with_mover(group(), "all_reduce", in.device(), options.stream, [&](Collective& call, auto& mover) {
    std::span<std::byte> result;
    bool one_step = false;
    call.open([&](Signature& signature) {
      const std::span input = mover.input("in", in);
      result = mover.output(out, in.dtype());
      check_length("out", std::ssize(result), std::ssize(input), in.dtype());
      describe(signature, input, in.dtype(), options);
      one_step = std::ssize(input) <= mover.one_step_bytes();
      const bool in_place = input.data() == result.data();
      mover.offer(signature, {.input = input,
                              .out = result,
                              .in_place = in_place,
                              .longest = std::ssize(input),
                              .fate = !in_place  ? Fate::kKept
                                      : one_step ? Fate::kOverwritten
                                                 : Fate::kReduced,
                              .has_known_places = true});
    });
    mover.learn_offers();
    const int64_t bytes = std::ssize(result);
    if (one_step) {
      const auto whole = [&](int /*source*/, int /*reader*/) { return Range{0, bytes}; };
      return mover.reduce({whole, bytes, true}, result, in.dtype(), options.op);
    }

    // A reduce-scatter and then an all-gather, which together move what a ring would.
    mover.reduce_shares(result, in.dtype(), options.op);
  });
}

void Team::reduce(const TensorView& out, const ConstTensorView& in, int root, const ReduceOptions& options) const {
  run_with_mover(group(), "reduce", in.device(), options.stream, [&](Collective& call, auto& mover) {
    std::span<const std::byte> input;
    std::span<std::byte> result;
    const auto part = [&](int reader) { return Range{0, reader == root ? std::ssize(input) : 0}; };
    call.open([&](Signature& signature) {
      input = mover.input("in", in);
      check_root(root, call.size());
      if (call.rank() == root) {
        result = mover.output(out, in.dtype());
        check_length("out", std::ssize(result), std::ssize(input), in.dtype());
      }
      describe(signature, input, in.dtype(), options);
      signature.add("root", root);
      const bool in_place = input.data() == result.data();
      mover.offer(signature, {.input = input,
                              .out = result,
                              .in_place = in_place,
                              .longest = std::ssize(input),
                              .fate = in_place ? Fate::kReduced : Fate::kKept,
                              .division = Division{part, std::ssize(input)}});
    });
    mover.learn_offers();
    if (mover.crowds_the_root(std::ssize(input)))
      return mover.reduce_in_shares(std::ssize(input), result, root, in.dtype(), options.op);
    const auto to_root = [&](int /*source*/, int reader) { return part(reader); };
    mover.reduce({to_root, std::ssize(input), false}, result, in.dtype(), options.op);
  });
}

}  // namespace symfuse
