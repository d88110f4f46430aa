#include "collectives/relay.h"

#include <algorithm>

#include "collectives/pooled.h"
#include "runtime/pipeline.h"

namespace symfuse::detail {
namespace {

/// Long enough to hide the cost of a message, and short enough to be consumed from the cache.
constexpr int64_t kConsumedChunk = 256 * kKiB;

/// Of what lands in its place, only the part from neighbours is read again.
constexpr int64_t kCopiedChunk = 2 * kMiB;

constexpr Pipeline kRelayed{.lag = 1};

}  // namespace

void Relay::plan(int64_t longest_chunk, int loads) {
  const int64_t lanes = kRelayed.buffers() * call_.size() * loads;
  const int64_t room = call_.workspace_room(lanes * kLargestElement) / lanes / kLargestElement * kLargestElement;
  loads_ = loads;
  chunk_ = std::min({longest_chunk, room, round_up(std::max<int64_t>(flow_.longest, 1), kCacheLine)});
  rounds_ = ceil_div(flow_.longest, chunk_);
  workspace_ = call_.workspace(kRelayed.buffers_for(rounds_) * call_.size() * loads * chunk_);
}

Address Relay::lane(Load load, int64_t round, int sender) const {
  return workspace_ +
         ((kRelayed.buffer_of(round) * call_.size() + sender) * loads_ + static_cast<int>(load) % loads_) * chunk_;
}

void Relay::consume(Consume consume, bool overwrites, std::span<std::byte> answers) {
  plan(kConsumedChunk, answers.empty() ? 1 : 2);
  const int me = call_.rank();
  const auto send = [&](int64_t round) {
    const Traced traced(call_.tracer(), Activity::kTransfer, "send");
    call_.send_to_all(Channel::kSent, lane(Load::kInput, round, me), [&](int reader) {
      const Range range = chunk_of(round, me, reader);
      return input_.subspan(range.first, range.count);
    });
  };
  const auto take = [&](int64_t round) {
    call_.await_all(Channel::kSent);
    if (overwrites) call_.finish_sends();
    consume_on_pool(call_, flow_, consume, round * chunk_, chunk_, [&](int rank) {
      const Range range = chunk_of(round, rank, me);
      return rank == me ? bytes_of(input_.data(), range)
                        : bytes_of(lane(Load::kInput, round, rank).local(), {0, range.count});
    });
    if (answers.empty()) return;
    const Range mine = chunk_of(round, me, me);
    send_output(
        Channel::kReturned, round, [&](int /*reader*/) { return bytes_of(answers.data(), mine); }, mine.first);
  };
  const auto collect = [&](int64_t round) {
    if (answers.empty()) return;
    collect_output(Channel::kReturned, round, answers, [&](int reader) { return chunk_of(round, me, reader); });
  };
  kRelayed.run(rounds_, send, take, collect);
}

void Relay::copy(std::span<std::byte> out, PlaceOf place) {
  if (call_.group().are_all_apart()) {
    // Nothing passes through the workspace. Pieces that differ take turns in chunks, so that all peers have some.
    chunk_ = flow_.shared ? flow_.longest : kConsumedChunk;
    rounds_ = ceil_div(flow_.longest, chunk_);
  } else {
    plan(kCopiedChunk, 1);
  }
  const int me = call_.rank();
  const auto in_output = [&](int64_t round, int source) {
    return Range{place(source), flow_.piece(source, me).count}.part(round * chunk_, chunk_);
  };
  const auto send = [&](int64_t round) {
    const auto data_for = [&](int reader) { return bytes_of(input_.data(), chunk_of(round, me, reader)); };
    send_output(Channel::kSent, round, data_for, in_output(round, me).first);
    copy_on_pool(call_, out.data() + in_output(round, me).first, data_for(me).data(), in_output(round, me).count,
                 stores_for_output(call_, std::ssize(out)));
  };
  kRelayed.run(rounds_, send, [&](int64_t round) {
    collect_output(Channel::kSent, round, out, [&](int source) { return in_output(round, source); });
  });
}

void Relay::send_output(Channel channel, int64_t round, DataFor data_for, int64_t offset) {
  const Traced traced(call_.tracer(), Activity::kTransfer, "send");
  const auto dest = [&](int rank) {
    return lands_in_place(rank) ? window_->start() + offset : lane(Load::kOutput, round, call_.rank());
  };
  call_.send_to_all(channel, dest, data_for);
}

void Relay::collect_output(Channel channel, int64_t round, std::span<std::byte> out, FunctionRef<Range(int)> range) {
  call_.await_all(channel);
  for (int rank = 0; rank < call_.size(); ++rank) {
    if (rank == call_.rank() || lands_in_place(rank)) continue;
    copy_on_pool(call_, out.data() + range(rank).first, lane(Load::kOutput, round, rank).local(), range(rank).count,
                 stores_for_output(call_, std::ssize(out)));
  }
}

}  // namespace symfuse::detail
