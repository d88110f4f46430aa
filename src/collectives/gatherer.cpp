#include "collectives/gatherer.h"

#include <algorithm>

#include "base/copy.h"
#include "collectives/pooled.h"
#include "collectives/relay.h"
#include "runtime/pipeline.h"

namespace symfuse::detail {
namespace {

/// What a thread stages in one round: with the peers' chunks and the user's data, it fits an L2 cache.
constexpr int64_t kRoundBytes = 256 * kKiB;

/// With many PEs, chunks shorter than this would cost more in signals than they save in misses.
constexpr int64_t kShortestChunk = 16 * kKiB;

/// This many bytes keep enough threads busy to fill a memory bus.
constexpr int64_t kLongestRound = 8 * kMiB;

}  // namespace

void Gatherer::offer(Signature& opening, std::span<const std::byte> input, int64_t longest, bool overwritten) {
  input_ = input;
  overwritten_ = overwritten;
  rides_along_ = longest >= 0 && longest <= Mailbox::kMaxPayload;
  if (rides_along_) return opening.carry(input);
  location_ = overwritten ? Heap::Location{} : call_.group().heap().locate(input);
  opening.carry(std::as_bytes(std::span(&location_, 1)));
}

void Gatherer::offer_output(std::span<std::byte> out) {
  if (!call_.group().on_one_host() && !rides_along_) window_.emplace(call_, out);
}

void Gatherer::learn_offers() {
  buffers_.inputs.resize(call_.size());
  buffers_.parts.resize(call_.size());
  in_place_ = true;
  for (int rank = 0; rank < call_.size(); ++rank) {
    if (rides_along_) {
      buffers_.inputs[rank] = call_.payload(rank);
    } else if (const auto location = call_.payload_as<Heap::Location>(rank); location.found()) {
      const Address address = call_.group().heap().address_of(location);
      buffers_.inputs[rank] = call_.job().transport().peer_pointer(call_.group().pes()[rank], address);
    } else {
      in_place_ = false;
    }
  }
  in_place_ = in_place_ && (rides_along_ || call_.group().is_mapped());
}

void Gatherer::offer_next(std::span<const std::byte> input) {
  call_.open([&](Signature& opening) { offer(opening, input, -1, false); });
  learn_offers();
}

void Gatherer::run(const Flow& flow, Consume consume) {
  if (is_staged()) return run_and_answer(flow, consume, {});
  read_in_place(flow, consume);
  if (!rides_along_) call_.barrier();  // Our input is ours again only when the peers have read it.
}

void Gatherer::run_and_answer(const Flow& flow, Consume consume, std::span<std::byte> answers) {
  if (call_.group().is_mapped()) return read_staged(flow, consume, answers);
  const auto pooled = [&](int64_t offset, std::span<const std::span<const std::byte>> parts) {
    consume_on_pool(call_, flow, consume, offset, parts);
  };
  Relay(call_, flow, input_, window_).consume(pooled, buffers_.parts, overwritten_, answers);
}

void Gatherer::copy(const Flow& flow, std::span<std::byte> out, PlaceOf place) {
  if (is_staged() && window_ && flow.shared) return Relay(call_, flow, input_, window_).copy(out, place);
  run(flow, [&](int64_t offset, std::span<const std::span<const std::byte>> parts) {
    for (int source = 0; source < std::ssize(parts); ++source) {
      if (parts[source].empty()) continue;
      copy_bytes(&out[place(source) + offset], parts[source].data(), std::ssize(parts[source]), std::ssize(out));
    }
  });
}

/// Each answer overwrites the chunk that it came from: its lines are in this core's cache already, and when their owner
/// has read them, they are in its cache for a later round.
void Gatherer::answer(const Flow& flow, std::span<std::byte> answers, Address buffer, int64_t offset, int64_t chunk) {
  const int me = call_.rank();
  const Range mine = flow.piece(me, me).part(offset, chunk);
  for (int step = 1; step < call_.size() && mine.count > 0; ++step) {
    copy_on_pool(call_, call_.mapped((me + step) % call_.size(), buffer + me * chunk), &answers[mine.first], mine.count,
                 0);
  }
  call_.signal_all(Channel::kReturned);
  call_.await_all(Channel::kReturned);
  for (int reader = 0; reader < call_.size(); ++reader) {
    const Range part = flow.piece(me, reader).part(offset, chunk);
    if (reader != me)
      copy_on_pool(call_, answers.data() + part.first, buffer.local() + reader * chunk, part.count,
                   std::ssize(answers));
  }
}

void Gatherer::read_in_place(const Flow& flow, Consume consume) {
  const Traced traced(call_.tracer(), Activity::kTransfer, "read peers");
  if (!rides_along_) buffers_.inputs[call_.rank()] = input_.data();
  for (int rank = 0; rank < call_.size(); ++rank) {
    const Range piece = flow.piece(rank, call_.rank());
    buffers_.parts[rank] = {buffers_.inputs[rank] + piece.first, static_cast<std::size_t>(piece.count)};
  }
  consume_on_pool(call_, flow, consume, 0, buffers_.parts);
}

void Gatherer::read_staged(const Flow& flow, Consume consume, std::span<std::byte> answers) {
  const Pipeline pipeline{.answered = !answers.empty()};
  const int me = call_.rank();
  const int64_t lanes = flow.shared ? 1 : call_.size();
  const int64_t all_lanes = pipeline.buffers() * lanes;
  const int64_t room = call_.workspace_room(all_lanes * kLargestElement) / all_lanes;
  const int64_t threads = is_large(call_, flow) ? call_.job().seat().fewest_threads : 1;
  const int64_t round_bytes = std::min(threads * kRoundBytes, kLongestRound);
  const int64_t chunk = std::min(std::max(round_bytes / lanes, kShortestChunk) / kCacheLine * kCacheLine,
                                 room / kLargestElement * kLargestElement);
  const Address workspace = call_.workspace(all_lanes * chunk);
  const auto buffer = [&](int64_t round) { return workspace + pipeline.buffer_of(round) * lanes * chunk; };

  const auto stage = [&](int64_t round) {
    const Traced traced(call_.tracer(), Activity::kTransfer, "stage");
    for (int reader = 0; reader < lanes; ++reader) {
      const Range part = flow.piece(me, reader).part(round * chunk, chunk);
      if (flow.shared || reader != me)
        copy_on_pool(call_, buffer(round).local() + reader * chunk, input_.data() + part.first, part.count, 0);
    }
    call_.signal_all(Channel::kSent);
  };
  const auto read = [&](int64_t round) {
    call_.await_all(Channel::kSent);
    const Traced traced(call_.tracer(), Activity::kTransfer, "read peers");
    const Address lane = buffer(round) + (flow.shared ? 0 : me * chunk);
    for (int rank = 0; rank < call_.size(); ++rank) {
      const Range part = flow.piece(rank, me).part(round * chunk, chunk);
      const std::byte* data = rank == me ? input_.data() + part.first : call_.mapped(rank, lane);
      buffers_.parts[rank] = {data, static_cast<std::size_t>(part.count)};
    }
    consume_on_pool(call_, flow, consume, round * chunk, buffers_.parts);
    if (pipeline.answered) answer(flow, answers, buffer(round), round * chunk, chunk);
  };
  pipeline.run(ceil_div(flow.longest, chunk), stage, read);
}

}  // namespace symfuse::detail
