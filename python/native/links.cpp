#include "links.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

namespace symfuse::python {
namespace {

using std::int64_t;
using std::uint64_t;

constexpr int64_t kCacheLine = 64;
static_assert(sizeof(Links::Header) <= kCacheLine);

/// Each peer's flags have a cache line of their own.
constexpr int64_t kFlagsPerPeer = kCacheLine / sizeof(uint64_t);

/// A ring of 1 MiB lets the writer and the reader copy at the same time, within their caches. Beyond four PEs the rings
/// shrink, so that together they stay at 4 MiB, but never below 128 KiB each.
int64_t payload_for(int pes) {
  const auto share = static_cast<int64_t>(std::bit_floor((uint64_t{4} << 20) / pes / Links::kSlots));
  return std::clamp<int64_t>(share, 16 << 10, 128 << 10);
}

/// In each round the PEs whose numbers add up to it, modulo the size, form a team. So each meets every PE once.
std::vector<Team> split_into_pairs(const Team& team) {
  std::vector<Team> pairs(team.size(), team);
  for (int round = 0; round < team.size(); ++round) {
    const int peer = (round + team.size() - team.pe()) % team.size();
    pairs[peer] = team.split(std::min(team.pe(), peer)).value();
  }
  return pairs;
}

/// Acquire: pairs with `Team::signal`.
uint64_t load(const SymmetricSpan<uint64_t>& flag) { return std::atomic_ref(flag[0]).load(std::memory_order_acquire); }

}  // namespace

Links::Links(const Team& team)
    : team_(team),
      pairs_(split_into_pairs(team)),
      max_payload_(payload_for(size())),
      slots_(team.alloc<std::byte>(size() * kSlots * (kCacheLine + max_payload_))),
      flags_(team.alloc<uint64_t>(size() * kFlagsPerPeer)),
      bell_(team.alloc<uint64_t>(1)),
      written_(size()),
      read_(size()) {}

SymmetricSpan<uint64_t> Links::flag(int of_peer, Flag which) const {
  return flags_.at(of_peer * kFlagsPerPeer + which);
}

SymmetricSpan<std::byte> Links::slot(int of_peer, uint64_t packet) const {
  const int64_t bytes = kCacheLine + max_payload_;
  return slots_.slice((of_peer * kSlots + packet % kSlots) * bytes, bytes);
}

bool Links::has_room(int peer) const { return written_[peer] - load(flag(peer, kRead)) < kSlots; }

void Links::write(int peer, const Header& header, std::span<const std::byte> payload) {
  const SymmetricSpan<std::byte> target = slot(pe(), written_[peer]);
  team_.put(target.slice(kCacheLine, max_payload_), payload, peer);
  team_.put_signal(target, std::as_bytes(std::span(&header, 1)), flag(pe(), kWritten), ++written_[peer], SignalOp::kSet,
                   peer);
  ring(peer);
}

std::optional<Links::Packet> Links::peek(int peer) const {
  if (load(flag(peer, kWritten)) == read_[peer]) return std::nullopt;
  const std::byte* const start = slot(peer, read_[peer]).data();
  Packet packet{.header = {}, .payload = start + kCacheLine};
  std::memcpy(&packet.header, start, sizeof packet.header);
  return packet;
}

/// Room goes back half a ring at a time. A writer whose packets have all been read thus always has some.
void Links::pop(int peer) {
  if (++read_[peer] % (kSlots / 2) != 0) return;
  team_.signal(flag(pe(), kRead), read_[peer], SignalOp::kSet, peer);
  ring(peer);
}

void Links::say_farewell() const {
  for (int peer = 0; peer < size(); ++peer) {
    team_.signal(flag(pe(), kFarewell), 1, SignalOp::kSet, peer);
    ring(peer);
  }
}

bool Links::has_said_farewell(int peer) const { return load(flag(peer, kFarewell)) != 0; }

uint64_t Links::bell() const { return load(bell_); }

void Links::ring(int peer) const { team_.signal(bell_, 1, SignalOp::kAdd, peer); }

void Links::await_bell(uint64_t seen, std::optional<int> watched, const WaitOptions& limit) const {
  // A wait looks for lost PEs only once it sleeps, which other peers' packets may keep it from.
  check(seen, watched);
  try {
    team_of(watched).wait_until(bell_, Compare::kNotEqual, seen, limit);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kTimeout) throw;
    check(seen, watched);  // Throws if a timeout has failed the job.
  }
}

void Links::check(uint64_t seen, std::optional<int> watched) const {
  team_of(watched).test(bell_, Compare::kNotEqual, seen);
}

}  // namespace symfuse::python
