#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/signature.h"
#include "runtime/transport/transport.h"

namespace symfuse::detail {

/// Counting signals between two PEs of a team. An operator waits for every signal that it sends, so all operators can
/// use the same ones.
enum class Channel { kSent, kReturned };

/// A team's control memory: for each peer, a slot for its messages and a counter for each `Channel`.
class Mailbox {
 public:
  /// Up to this length, a payload for every member takes less time than another exchange.
  /// Its first 48 bytes share a cache line with the slot's flag, so a short one costs one miss.
  static int64_t longest_payload(int64_t members, bool has_network);
  static int64_t bytes_for(int64_t members, bool has_network);

  /// `pes` are the members' numbers in the job.
  Mailbox(Transport& transport, std::unique_ptr<Segment> segment, std::span<const int> pes, int rank, bool has_network);

  int64_t longest_payload() const { return longest_payload_; }
  std::uint64_t id() const { return segment_->id(); }

  /// Sends the next message to every member, this one included. Slots alternate: a member can be one message ahead of
  /// another but not two, so what arrived stays readable until this member's next `broadcast`.
  void broadcast(std::uint64_t tag, std::span<const std::byte> payload);
  /// The same, with a part of `payload` for each member. The caller finishes the started transfers before the next.
  void scatter(std::uint64_t tag, std::span<const std::byte> payload, PartFor part);

  bool arrived(int rank) const { return load_flag(&slot(rank).sequence) == sequence_; }
  std::uint64_t tag(int rank) const { return slot(rank).tag; }
  std::byte* payload(int rank) const { return reinterpret_cast<std::byte*>(&slot(rank) + 1); }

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

  /// Its payload follows it.
  struct Slot {
    std::uint64_t sequence;
    std::uint64_t tag;
  };

  /// Two lines apart, since CPUs fetch lines in pairs.
  struct alignas(2 * kCacheLine) Counter {
    std::uint64_t value;
  };

  using Counters = std::array<Counter, kChannels>;

  // What comes from one rank: the counters, and then two slots.
  static int64_t slot_bytes(int64_t payload) { return round_up(int64_t{sizeof(Slot)} + payload, 2 * kCacheLine); }
  static int64_t inbox_bytes(int64_t payload) { return int64_t{sizeof(Counters)} + 2 * slot_bytes(payload); }

  std::byte* inbox(int rank) const { return segment_->local() + rank * inbox_bytes(longest_payload_); }
  const Counter& counter(int rank, int channel) const { return (*reinterpret_cast<Counters*>(inbox(rank)))[channel]; }
  Slot& slot(int rank) const {
    return *reinterpret_cast<Slot*>(inbox(rank) + sizeof(Counters) + sequence_ % 2 * slot_bytes(longest_payload_));
  }
  Address address_of(const void* local) const;
  /// Starts the next message, and fills this member's own slot. Returns what another needs of that.
  std::span<const std::byte> post_to_self(std::uint64_t tag, std::span<const std::byte> payload);
  /// `message` is a tag and a payload.
  void post(std::size_t rank, std::span<const std::byte> message);
  Address own_counter(Channel channel) const { return address_of(&counter(rank_, static_cast<int>(channel))); }

  Transport& transport_;
  const std::unique_ptr<Segment> segment_;
  const std::span<const int> pes_;
  const int rank_;
  const int64_t longest_payload_;
  std::uint64_t sequence_ = 0;
  std::vector<std::array<std::uint64_t, kChannels>> consumed_;
  std::vector<std::byte> scattered_;  ///< A message for each other member.
};

}  // namespace symfuse::detail
