#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/transport/transport.h"

namespace symfuse::detail {

/// Counting signals between two PEs of a team. An operator waits for every signal that it sends, so all operators can
/// use the same ones.
enum class Channel { kSent, kReturned };

/// A team's control memory: for each peer, a slot for its messages and a counter for each `Channel`.
class Mailbox {
 public:
  /// The first 48 bytes share a cache line with the slot's flag, so a short message costs one miss.
  static constexpr int64_t kMaxPayload = 1008;

  static int64_t bytes_for(int64_t members);

  /// `pes` are the members' numbers in the job.
  Mailbox(Transport& transport, std::unique_ptr<Segment> segment, std::span<const int> pes, int rank);

  std::uint64_t id() const { return segment_->id(); }

  /// Sends the next message to every member, this one included. Slots alternate: a member can be one message ahead of
  /// another but not two, so what arrived stays readable until this member's next `broadcast`.
  void broadcast(std::uint64_t tag, std::span<const std::byte> payload);

  bool arrived(int rank) const { return load_flag(&slot(rank).sequence) == sequence_; }
  std::uint64_t tag(int rank) const { return slot(rank).tag; }
  const std::byte* payload(int rank) const { return slot(rank).payload.data(); }

  void signal(Channel channel, int rank);
  /// Puts `source` first, in the same message if the transport can. It is borrowed, as by `Transport::start_put`.
  void send_and_signal(Channel channel, int rank, Address dest, std::span<const std::byte> source);
  /// The signals from `rank` that have not been consumed.
  int64_t pending(Channel channel, int rank) const;
  void consume(Channel channel, int rank) { ++consumed_[rank][static_cast<int>(channel)]; }
  /// Consumes what this member has signalled to itself.
  void drop_own_signals();

 private:
  static constexpr int kChannels = 2;

  struct Slot {
    std::uint64_t sequence;
    std::uint64_t tag;
    std::array<std::byte, kMaxPayload> payload;
  };

  /// Two lines apart, since CPUs fetch lines in pairs.
  struct alignas(2 * kCacheLine) Counter {
    std::uint64_t value;
  };

  struct Inbox {
    std::array<Slot, 2> slots;
    std::array<Counter, kChannels> counters;
  };

  const Inbox& inbox(int rank) const { return reinterpret_cast<const Inbox*>(segment_->local())[rank]; }
  const Slot& slot(int rank) const { return inbox(rank).slots[sequence_ % 2]; }
  Address address_of(const void* local) const;
  Address own_counter(Channel channel) const { return address_of(&inbox(rank_).counters[static_cast<int>(channel)]); }

  Transport& transport_;
  const std::unique_ptr<Segment> segment_;
  const std::span<const int> pes_;
  const int rank_;
  std::uint64_t sequence_ = 0;
  std::vector<std::array<std::uint64_t, kChannels>> consumed_;
};

}  // namespace symfuse::detail
