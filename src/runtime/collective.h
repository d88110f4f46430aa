#pragma once

#include <cstring>
#include <memory>
#include <span>
#include <string_view>

#include "base/function_ref.h"
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/group.h"
#include "runtime/signature.h"

namespace symfuse::detail {

/// One collective call on a team, from its first check to its last wait.
///
/// An error raised by `open`, `together` or `refuse` is agreed: every PE throws it, and the team stays usable. Any
/// other exception would leave the peers waiting, so it fails the job.
class Collective final : public Bootstrap {
 public:
  static void run(Group& group, std::string_view name, FunctionRef<void(Collective&)> body) {
    static constexpr Subject kNone;
    run(group, name, kNone, body);
  }
  static void run(Group& group, std::string_view name, const Subject& subject, FunctionRef<void(Collective&)> body);

  Group& group() const { return group_; }
  Job& job() const { return group_.job(); }
  const Tracer& tracer() const { return tracer_; }
  /// In a job with a network, the same on all members, and different for each of a PE's teams.
  std::uint64_t team_id() const { return mailbox_.id(); }

  /// Every collective starts here. `check` tests this PE's arguments, records those that must be equal on all PEs, and
  /// may add a payload. Then one exchange is the verdict, a barrier, and an all-gather of the payloads.
  void open(FunctionRef<void(Signature&)> check);

  /// `open` for a call in which all PEs pass the same arguments, if `are_alike`, and each then waits for all others
  /// after it has used the workspace. In a `Lockstep` it only runs `check`, and an error fails the job.
  void open_alike(bool are_alike, FunctionRef<void(Signature&)> check);
  /// In a check: whether the signature will be compared, so that hashing the arguments is worth its time.
  bool compares() const { return size() > 1 && !in_lockstep_; }

  /// Throws an error that every PE has derived alike from what they exchanged. It counts as agreed.
  [[noreturn]] void refuse(const Error& error);

  /// The most that is worth carrying in an exchange.
  int64_t longest_payload() const { return mailbox_.longest_payload(); }

  /// This PE's copy of what `rank` sent in the latest exchange.
  std::byte* payload(int rank) const { return own_payload_ != nullptr ? own_payload_ : mailbox_.payload(rank); }

  template <class T>
  T payload_as(int rank) const {
    T value;
    std::memcpy(&value, payload(rank), sizeof value);
    return value;
  }

  void together(FunctionRef<void()> step) override;
  void all_gather_bytes(std::span<std::byte> all, std::span<const std::byte> mine) override;
  void barrier() { exchange(0, {}); }

  /// The barrier, with a payload, after this PE has read inputs that their owners only lent it. An owner that gave up
  /// waiting has taken its input back, and has failed the job first, so this throws rather than trust what was read.
  void finish_reading(std::span<const std::byte> payload = {});

  /// `address` on `rank`, for plain loads and stores, or null.
  std::byte* mapped(int rank, Address address) const {
    return job().transport().peer_pointer(group_.pes()[rank], address);
  }

  /// Puts `source` to `rank`. Over a network that only begins here: `source` is borrowed until `finish_sends`, or the
  /// end of the call, or until `rank` shows that it has the data.
  void send(int rank, Address dest, std::span<const std::byte> source);
  void finish_sends();

  /// `send`s each other rank its `part`, at `dest`, and then does as `signal_all`.
  void send_to_all(Channel channel, Address dest, FunctionRef<std::span<const std::byte>(int rank)> part) {
    send_to_all(
        channel, [&](int /*rank*/) { return dest; }, part);
  }
  void send_to_all(Channel channel, FunctionRef<Address(int rank)> dest,
                   FunctionRef<std::span<const std::byte>(int rank)> part);
  /// The same for one rank.
  void send_and_signal(Channel channel, int rank, Address dest, std::span<const std::byte> source) {
    mailbox_.send_and_signal(channel, rank, dest, source);
  }

  /// Signals every rank, this one too, after all that has been sent to it.
  void signal_all(Channel channel);
  /// Consumes one signal from every rank.
  void await_all(Channel channel);
  /// Or from those that `sends` names.
  void await(Channel channel, FunctionRef<bool(int rank)> sends);
  /// How many have arrived and not been consumed.
  int64_t signals_from(Channel channel, int rank) const { return mailbox_.pending(channel, rank); }

  /// For long computations: throws if the job has failed, the user interrupts, or a rank is gone that cannot have
  /// finished the call.
  void check_peers(FunctionRef<bool(int rank)> is_unfinished);

  /// Collective.
  std::unique_ptr<Segment> make_segment(int64_t bytes, std::string_view purpose,
                                        Completion completion = Completion::kByQuiet);

  /// The team's limit on the workspace. Throws, as agreed, if that is less than `least`, which all PEs pass alike.
  int64_t workspace_room(int64_t least);

  /// Collective. The team's symmetric workspace, grown to at least `bytes`, which is within the team's limit. Peers may
  /// still use it when a call ends, so nobody writes it before the next one is open.
  Address workspace(int64_t bytes);

  /// A `T` that belongs to the team, for an operator to keep its buffers in from call to call.
  template <class T>
  T& state() {
    return group_.operator_state_.get<T>();
  }

 private:
  Collective(Group& group, std::string_view name, const Subject& subject);

  void exchange(std::uint64_t tag, std::span<const std::byte> payload, const std::optional<PartFor>& part = {});
  Address lockstep_half();
  void wait_for_all(FunctionRef<bool(int rank)> arrived);
  [[noreturn]] void throw_verdict(const Signature& signature, const std::optional<Error>& error);

  Group& group_;
  Mailbox& mailbox_;
  const std::string_view name_;
  const Tracer tracer_;
  bool agreed_ = false;
  bool in_lockstep_ = false;
  std::byte* own_payload_ = nullptr;  ///< Stands for everyone's, after an opening that exchanged nothing.
};

}  // namespace symfuse::detail
