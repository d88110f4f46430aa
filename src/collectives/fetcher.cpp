#include "collectives/fetcher.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "collectives/pooled.h"

namespace symfuse::detail {
namespace {

/// Staging a shorter piece takes less than the system call.
constexpr int64_t kShortestFetch = 32 * kKiB;

/// Past the caches a `Stager` is faster, since it can stream its stores and pins no pages.
constexpr int64_t kLongestFetch = 8 * kMiB;

bool fetch(const Collective& call, int source, std::byte* dest, const std::byte* input, Range part) {
  return part.count == 0 ||
         call.job().board().hosts().read_memory(call.group().pes()[source], dest, input + part.first, part.count);
}

}  // namespace

bool Fetcher::is_unchanged(std::span<const std::byte> input) {
  constexpr int64_t kSamples = 8;
  if (std::ssize(input) < kShortestFetch) return true;  // Too short to matter, beside a piece that is worth fetching.
  const std::uint64_t place = mix_hash(mix_hash(0, reinterpret_cast<std::uintptr_t>(input.data())), input.size());
  std::uint64_t fingerprint = place;
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    std::uint64_t word = 0;
    std::memcpy(&word, &input[(input.size() - sizeof word) * sample / (kSamples - 1)], sizeof word);
    fingerprint = mix_hash(fingerprint, word);
  }
  return std::exchange(fingerprints_[place % fingerprints_.size()], fingerprint) == fingerprint;
}

bool Fetcher::suits(const Flow& flow) const {
  return !denied_ && flow.longest >= kShortestFetch && flow.longest <= kLongestFetch;
}

bool Fetcher::copy(Collective& call, const Flow& flow, Inputs inputs, std::span<std::byte> out, PlaceOf place) {
  const int me = call.rank();
  std::atomic<bool> has_read = true;
  share_out(call, flow, flow.longest, [&](Range share) {
    const Traced traced(call.tracer(), Activity::kTransfer, "fetch");
    for (int step = 1; step <= call.size(); ++step) {
      const int source = (me + step) % call.size();
      const Range part = flow.piece(source, me).part(share.first, share.count);
      if (part.count == 0) continue;
      std::byte* const dest = &out[place(source) + share.first];
      if (source == me) {
        copy_bytes(dest, inputs[me] + part.first, part.count, stores_for_output(call, std::ssize(out)));
      } else if (!fetch(call, source, dest, inputs[source], part)) {
        has_read = false;
      }
    }
  });
  return agree(call, has_read);
}

bool Fetcher::reduce(Collective& call, const Flow& flow, Inputs inputs, std::span<std::byte> out, Consume consume) {
  const int me = call.rank();
  const int peer = 1 - me;
  std::atomic<bool> has_read = true;
  share_out(call, flow, std::ssize(out), [&](Range share) {
    const Traced traced(call.tracer(), Activity::kTransfer, "fetch");
    const auto part = [&](int source) { return flow.piece(source, me).part(share.first, share.count); };
    if (!fetch(call, peer, out.data() + share.first, inputs[peer], part(peer))) has_read = false;
    consume(share.first,
            [&](int source) { return source == me ? bytes_of(inputs[me], part(me)) : bytes_of(out.data(), share); });
  });
  return agree(call, has_read);
}

/// Also the barrier after which each input is its owner's again.
bool Fetcher::agree(Collective& call, bool has_read) {
  call.finish_reading(std::as_bytes(std::span(&has_read, 1)));
  for (int rank = 0; rank < call.size(); ++rank) denied_ = denied_ || !call.payload_as<bool>(rank);
  return !denied_;
}

}  // namespace symfuse::detail
