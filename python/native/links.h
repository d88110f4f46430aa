#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <symfuse/symfuse.h>

namespace symfuse::python {

/// An ordered stream of packets from every PE of a team to every PE, through rings of slots in symmetric memory.
///
/// One thread at a time writes and reads. The const calls may run beside it.
class Links {
 public:
  /// It means nothing to the link.
  struct Header {
    std::int64_t kind = 0;
    std::int64_t id = 0;
    std::int64_t tag = 0;
    std::int64_t bytes = 0;
  };

  struct Packet {
    Header header;
    const std::byte* payload;
  };

  static constexpr std::int64_t kSlots = 8;

  /// Collective.
  explicit Links(const Team& team);

  int pe() const { return team_.pe(); }
  int size() const { return team_.size(); }
  std::int64_t max_payload() const { return max_payload_; }

  bool has_room(int peer) const;
  /// Needs room.
  void write(int peer, const Header& header, std::span<const std::byte> payload = {});
  /// The oldest packet from `peer`, which stays valid until `pop`.
  std::optional<Packet> peek(int peer) const;
  void pop(int peer);

  /// Tells every PE that this one will write nothing more.
  void say_farewell() const;
  bool has_said_farewell(int peer) const;

  /// A count that grows after each packet, each gift of room and each farewell that reaches this PE.
  std::uint64_t bell() const;
  /// Rings this PE's own bell.
  void ring() const { ring(pe()); }

  /// Returns once the bell has moved on from `seen`, or at the `limit`. Throws if the job has failed, and fails it if
  /// `watched` is lost before the bell moves. Without `watched`, any lost PE does that.
  void await_bell(std::uint64_t seen, std::optional<int> watched, const WaitOptions& limit) const;
  /// `await_bell` without the wait.
  void check(std::uint64_t seen, std::optional<int> watched) const;

 private:
  /// What a peer tells this PE: how many packets it has written to it and read from it, and whether it has finished.
  enum Flag { kWritten, kRead, kFarewell };

  SymmetricSpan<std::uint64_t> flag(int of_peer, Flag which) const;
  SymmetricSpan<std::byte> slot(int of_peer, std::uint64_t packet) const;
  const Team& team_of(std::optional<int> watched) const { return watched ? pairs_[*watched] : team_; }
  void ring(int peer) const;

  Team team_;
  /// By peer, the team of it and this PE. A wait blames any member of its team that is gone, and a PE that has finished
  /// may leave while two others still talk. This PE's own entry is a team of one, whose waits blame nobody.
  std::vector<Team> pairs_;
  std::int64_t max_payload_;
  Symmetric<std::byte> slots_;
  Symmetric<std::uint64_t> flags_;
  Symmetric<std::uint64_t> bell_;
  std::vector<std::uint64_t> written_;
  std::vector<std::uint64_t> read_;
};

}  // namespace symfuse::python
