#include "collectives/stager.h"

#include <algorithm>

#include "base/handover.h"
#include "collectives/pooled.h"
#include "runtime/pipeline.h"

namespace symfuse::detail {
namespace {

/// What a thread stages in one round: with the peers' chunks and the user's data, it fits an L2 cache.
constexpr int64_t kRoundBytes = 256 * kKiB;

/// This many bytes keep enough threads busy to fill a memory bus.
constexpr int64_t kLongestRound = 8 * kMiB;

/// The reader of the first chunk waits for it, and nobody refills the last. With this many, that costs little.
constexpr int64_t kFewestRounds = 4;

/// Shorter chunks would cost more in signals than they save.
constexpr int64_t kShortestChunk = 32 * kKiB;

void fill(std::byte* lane, std::span<const std::byte> data) {
  copy_bytes(lane, data.data(), std::ssize(data), Stores::kCached);
}

}  // namespace

void Stager::copy(std::span<std::byte> out, PlaceOf place) {
  const int me = call_.rank();
  const Stores stores = stores_for_output(call_, std::ssize(out));
  const auto read = [&](Share share, LaneOf lane_of) {
    for (int step = 0; step < call_.size(); ++step) {
      const int source = (me + step) % call_.size();
      const int64_t bytes = part(share, source, me).count;
      std::byte* const dest = bytes > 0 ? &out[place(source) + offset_of(share)] : nullptr;
      if (source == me || has_many_readers()) {
        copy_bytes(dest, source == me ? input_for(share, me).data() : lane_of(source), bytes, stores);
      } else {
        take_and_refill(dest, lane_of(source), bytes, input_for(share.next(), source), stores);
      }
    }
  };
  has_many_readers() ? publish(read) : trade(read);
}

void Stager::consume(Consume consume) {
  trade([&](Share share, LaneOf lane_of) {
    consume_share(consume, share, lane_of);
    for_each_peer([&](int peer) {
      const std::span next = input_for(share.next(), peer);
      fill(lane_of(peer), next);
      hand_back(lane_of(peer) + next.size(), part(share, peer, call_.rank()).count - std::ssize(next));
    });
  });
}

/// A lane stays with its source. The reader overwrites each chunk with its answer, and the source that with the next.
void Stager::consume_and_answer(Consume consume, std::span<std::byte> answers) {
  const int me = call_.rank();
  const Stores stores = stores_for_output(call_, std::ssize(answers));
  fill_first_chunks();
  for (int64_t round = 0; round < rounds_; ++round) {
    meet(Channel::kSent);
    for_each_share(round, "read peers", [&](Share share) {
      consume_share(consume, share, [&](int source) { return lane(source, me, share); });
      for_each_peer([&](int peer) { fill(lane(peer, me, share), bytes_of(answers.data(), part(share, me, me))); });
    });
    meet(Channel::kReturned);
    for_each_share(round, "stage", [&](Share share) {
      for_each_peer([&](int peer) {
        const Range theirs = part(share, me, peer);
        take_and_refill(answers.data() + theirs.first, lane(me, peer, share), theirs.count,
                        input_for(share.next(), peer), stores);
      });
    });
  }
}

void Stager::trade(Read read) {
  const int me = call_.rank();
  fill_first_chunks();
  for (int64_t round = 0; round < rounds_; ++round) {
    meet(Channel::kSent);
    for_each_share(round, "read peers", [&](Share share) {
      read(share, [&](int source) { return round % 2 == 0 ? lane(source, me, share) : lane(me, source, share); });
    });
  }
}

void Stager::publish(Read read) {
  constexpr Pipeline kPublished;
  plan(kPublished.buffers(), 1);
  const auto lane_of = [&](int source, Share share) { return lane(source, kPublished.buffer_of(share.round), share); };
  kPublished.run(rounds_, [&](int64_t round) {
    for_each_share(round, "stage", [&](Share share) {
      const std::span mine = input_for(share, call_.rank());
      copy_for_readers(lane_of(call_.rank(), share), mine.data(), std::ssize(mine));
    });
    meet(Channel::kSent);
    for_each_share(round, "read peers",
                   [&](Share share) { read(share, [&](int source) { return lane_of(source, share); }); });
  });
}

void Stager::plan(int64_t lanes, int64_t lanes_in_a_round) {
  const int64_t room = call_.workspace_room(lanes * kLargestElement) / lanes;
  const int64_t threads = is_large(call_, flow_) ? call_.job().seat().fewest_threads : 1;
  const int64_t longest = std::min(threads * kRoundBytes, kLongestRound) / lanes_in_a_round;
  const int64_t wanted = std::max(std::min(longest, threads * ceil_div(flow_.longest, kFewestRounds)), kShortestChunk);
  chunk_ = std::min(round_up(wanted, kCacheLine), room / kLargestElement * kLargestElement);
  rounds_ = ceil_div(flow_.longest, chunk_);
  workspace_ = call_.workspace(lanes * chunk_);
}

/// With a lane for each reader.
void Stager::fill_first_chunks() {
  plan(call_.size(), call_.size() - 1);
  for_each_share(0, "stage", [&](Share share) {
    for_each_peer([&](int peer) { fill(lane(call_.rank(), peer, share), input_for(share, peer)); });
  });
}

void Stager::meet(Channel channel) {
  call_.signal_all(channel);
  call_.await_all(channel);
}

void Stager::consume_share(Consume consume, Share share, LaneOf lane_of) const {
  const int me = call_.rank();
  consume(offset_of(share), [&](int source) {
    return source == me ? input_for(share, me) : bytes_of(lane_of(source), {0, part(share, source, me).count});
  });
}

void Stager::for_each_share(int64_t round, const char* name, FunctionRef<void(Share)> body) const {
  share_out(call_, flow_, Range{0, flow_.longest}.part(round * chunk_, chunk_).count, [&](Range bytes) {
    const Traced traced(call_.tracer(), Activity::kTransfer, name);
    body({round, bytes});
  });
}

/// Each PE starts with the next one, so that they do not all turn to the same peer at once.
void Stager::for_each_peer(FunctionRef<void(int)> body) const {
  for (int step = 1; step < call_.size(); ++step) body((call_.rank() + step) % call_.size());
}

}  // namespace symfuse::detail
