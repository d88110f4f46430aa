// The collectives that only move data.

#include <algorithm>

#include "base/errors.h"
#include "collectives/arguments.h"
#include "collectives/cpu_mover.h"

namespace symfuse {
namespace detail {
namespace {

/// Tells every PE where every piece of an uneven all-to-all lies, and returns the longest.
int64_t agree_on_pieces(Collective& call, CollectiveBuffers& buffers, DType type) {
  const int pes = call.size();
  buffers.pieces.resize(std::size_t{1} * pes * (pes + 1));
  const std::span all = std::span(buffers.pieces).first(std::size_t{1} * pes * pes);
  const std::span mine = std::span(buffers.pieces).last(pes);
  for (int rank = 0; rank < pes; ++rank) mine[rank] = buffers.sent[rank];
  call.all_gather_bytes(std::as_writable_bytes(all), std::as_bytes(mine));
  call.together([&] {
    for (int source = 0; source < pes; ++source) {
      const int64_t sent = all[source * pes + call.rank()].count;
      if (sent == buffers.received[source].count) continue;
      fail(ErrorCode::kMismatch, "it expects {} elements from PE {}, which sends {}",
           buffers.received[source].count / size_of(type), call.group().pes()[source], sent / size_of(type));
    }
  });
  return std::max_element(all.begin(), all.end(), [](Range a, Range b) { return a.count < b.count; })->count;
}

}  // namespace
}  // namespace detail

using namespace detail;

void Team::all_gather(const TensorView& out, const ConstTensorView& in, const AllGatherOptions& options) const {
  run_with_mover(group(), "all_gather", in.device(), options.stream, [&](Collective& call, auto& mover) {
    auto& buffers = call.state<CollectiveBuffers>();
    Parts& parts = buffers.received;
    std::span<std::byte> result;
    call.open([&](Signature& signature) {
      const std::span input = mover.input("in", in);
      result = mover.output(out, in.dtype());
      parts.assign("out", std::ssize(result), in.dtype(), options.counts, call.size());
      const Range mine = parts[call.rank()];
      check_length("in", std::ssize(input), mine.count, in.dtype());
      signature.add("dtype", name_of(in.dtype()))
          .add("total", std::ssize(result) / size_of(in.dtype()))
          .add("counts", options.counts)
          .add("row_shape", options.row_shape);
      mover.offer(signature, {.input = input,
                              .out = result,
                              .in_place = input.data() == result.data() + mine.first,
                              .longest = parts.longest(),
                              .has_known_places = true});
    });
    mover.learn_offers();
    const auto whole = [&](int source, int /*reader*/) { return Range{0, parts[source].count}; };
    mover.copy({whole, parts.longest(), true}, result, [&](int source) { return parts[source].first; });
  });
}

void Team::all_to_all(const TensorView& out, const ConstTensorView& in, const AllToAllOptions& options) const {
  run_with_mover(group(), "all_to_all", in.device(), options.stream, [&](Collective& call, auto& mover) {
    auto& buffers = call.state<CollectiveBuffers>();
    const bool even = options.send_counts.empty() && options.receive_counts.empty();
    const auto part = [&](int reader) { return buffers.sent[reader]; };
    std::span<std::byte> result;
    call.open([&](Signature& signature) {
      const std::span input = mover.input("in", in);
      result = mover.output(out, in.dtype());
      buffers.sent.assign("in", std::ssize(input), in.dtype(), options.send_counts, call.size());
      buffers.received.assign("out", std::ssize(result), in.dtype(), options.receive_counts, call.size());
      signature.add("dtype", name_of(in.dtype()))
          .add("parts", even ? "even" : "counted")
          .add("row_shape", options.row_shape);
      if (even) check_length("out", std::ssize(result), std::ssize(input), in.dtype());
      if (even) signature.add("total", std::ssize(input) / size_of(in.dtype()));
      const bool in_place = even && input.data() == result.data();
      mover.offer(signature, {.input = input,
                              .out = result,
                              .in_place = in_place,
                              .longest = even ? std::ssize(input) : -1,
                              .fate = in_place ? Fate::kOverwritten : Fate::kKept,
                              .has_known_places = even && !in_place,
                              .division = even ? std::optional(Division{part, buffers.sent.longest()}) : std::nullopt});
    });
    mover.learn_offers();
    const int64_t longest = even ? buffers.sent.longest() : agree_on_pieces(call, buffers, in.dtype());
    const auto piece = [&](int source, int reader) {
      return even ? part(reader) : buffers.pieces[source * call.size() + reader];
    };
    mover.copy({piece, longest, false, even}, result, [&](int source) { return buffers.received[source].first; });
  });
}

void Team::broadcast(const TensorView& data, int root, const BroadcastOptions& options) const {
  run_with_mover(group(), "broadcast", data.device(), options.stream, [&](Collective& call, auto& mover) {
    std::span<std::byte> bytes;
    call.open([&](Signature& signature) {
      bytes = {static_cast<std::byte*>(data.data()), mover.input("data", data).size()};
      check_root(root, call.size());
      signature.add("dtype", name_of(data.dtype()))
          .add("count", std::ssize(bytes) / size_of(data.dtype()))
          .add("root", root)
          .add("row_shape", options.row_shape);
      mover.offer(signature, {.input = bytes.first(call.rank() == root ? bytes.size() : 0),
                              .out = bytes,
                              .in_place = true,
                              .longest = std::ssize(bytes),
                              .has_known_places = true});
    });
    mover.learn_offers();
    if (mover.crowds_the_root(std::ssize(bytes))) return mover.broadcast_in_shares(bytes, root);
    const auto from_root = [&](int source, int /*reader*/) { return Range{0, source == root ? std::ssize(bytes) : 0}; };
    mover.copy({from_root, std::ssize(bytes), true}, bytes, [](int /*source*/) { return 0; });
  });
}

}  // namespace symfuse
