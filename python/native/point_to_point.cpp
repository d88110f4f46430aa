// Sends and receives, for the torch.distributed backend.

#include <unistd.h>

#include "array.h"
#include "messenger.h"
#include "team.h"

namespace symfuse::python {
namespace {

/// A transfer, and the array whose memory it borrows.
struct Loan {
  std::shared_ptr<Transfer> transfer;
  std::optional<Array> array;
};

/// The GIL guards it.
struct Mailroom {
  int size;
  pid_t owner = ::getpid();
  std::vector<Loan> orphans{};           ///< Unfinished transfers whose handles have been dropped.
  std::shared_ptr<Messenger> messenger;  ///< Null once closed. It is the last member, so it stops before they go.

  std::shared_ptr<Messenger> open() const {
    if (::getpid() != owner) throw Error(ErrorCode::kClosed, "the process group belongs to the parent of this process");
    if (!messenger) throw Error(ErrorCode::kClosed, "the process group has been destroyed");
    return messenger;
  }

  /// Dropping an array may run Python code, and so other threads. The list is therefore out of their reach meanwhile.
  void drop_ended_orphans() {
    for (Loan& loan : std::exchange(orphans, {})) {
      if (!loan.transfer->ended) orphans.push_back(std::move(loan));
    }
  }
};

struct MessengerHandle {
  std::shared_ptr<Mailroom> room;
};

struct TransferHandle {
  TransferHandle(std::shared_ptr<Mailroom> room, Loan loan) : room(std::move(room)), loan(std::move(loan)) {}
  TransferHandle(TransferHandle&&) = default;
  ~TransferHandle() {
    if (room && !loan.transfer->ended) room->orphans.push_back(std::move(loan));
  }

  std::shared_ptr<Mailroom> room;
  Loan loan;
};

MessengerHandle make_messenger(const TeamHandle& self) {
  auto messenger = unlocked([&] { return std::make_shared<Messenger>(self.team); });
  return {owned_by_this_process(new Mailroom{.size = self.team.size(), .messenger = std::move(messenger)})};
}

void close_messenger(const MessengerHandle& self, bool farewell) {
  if (::getpid() != self.room->owner || !self.room->messenger) return;
  unlocked([&, messenger = self.room->messenger] { messenger->close(farewell); });
  self.room->messenger.reset();
  const std::vector<Loan> dropped = std::exchange(self.room->orphans, {});
}

/// An `array` of None refuses the transfer, and a `peer` of None receives from any PE. A receive's array is contiguous.
TransferHandle post(const MessengerHandle& self, nb::handle name, nb::handle array, nb::handle peer, nb::handle tag) {
  const auto direction = choice<Transfer::Direction>("direction", name, {"send", "recv"});
  const bool receives = direction == Transfer::Direction::kReceive;
  const bool from_any = receives && peer.is_none();
  const int other = from_any ? Transfer::kAnyPeer : integer<int>("the rank", peer);
  if (!from_any && (other < 0 || other >= self.room->size)) {
    throw BadArgument("rank {} is out of range in a group of {}", other, self.room->size);
  }
  Array local = Array::optional("the tensor", array, receives ? Array::kOutput : Array::kInput);
  const std::span<std::byte> bytes = array.is_none() ? std::span<std::byte>() : local.bytes();
  const int64_t size = array.is_none() ? Transfer::kRefused : std::ssize(bytes);
  const auto transfer = std::make_shared<Transfer>(direction, other, integer("the tag", tag), bytes.data(), size);
  const std::shared_ptr<Messenger> messenger = self.room->open();
  self.room->drop_ended_orphans();
  TransferHandle handle(self.room, {transfer, std::move(local)});
  unlocked([&] { messenger->post(transfer); });
  return handle;
}

/// The peer, this end's bytes and the other's; or None at the timeout, unless there is a `failure` for that. An ended
/// transfer lets go of its array.
nb::object await_transfer(TransferHandle& self, nb::handle timeout, nb::handle failure) {
  const Transfer& transfer = *self.loan.transfer;
  if (!transfer.ended) {
    const std::string words = text("failure", failure);
    const WaitOptions limit{.timeout = unless_none(seconds, "timeout", timeout), .failure = words};
    const std::shared_ptr<Messenger> messenger = self.room->open();
    if (!unlocked([&] { return messenger->wait(transfer, limit); })) return nb::none();
  }
  const std::optional<Array> returned = std::exchange(self.loan.array, std::nullopt);
  return nb::make_tuple(transfer.peer, transfer.bytes, transfer.peer_bytes);
}

bool has_ended(const TransferHandle& self) { return self.loan.transfer->ended; }

void catch_up(const MessengerHandle& self) {
  if (!self.room->messenger || self.room->messenger->is_idle()) return;
  unlocked([messenger = self.room->open()] { messenger->catch_up(); });
}

void watch_transfer(const TransferHandle& self) {
  unlocked([&, messenger = self.room->open()] { messenger->watch(*self.loan.transfer); });
}

void await_watched(const MessengerHandle& self) {
  unlocked([messenger = self.room->open()] { messenger->await_watched(); });
}

}  // namespace

void bind_point_to_point(nb::module_& module) {
  const nb::class_<MessengerHandle> messenger(module, "Messenger");
  const nb::class_<TransferHandle> transfer(module, "Transfer");
  define(module, "make_messenger", make_messenger);
  define(module, "close_messenger", close_messenger);
  define(module, "post", post);
  define(module, "await_transfer", await_transfer);
  define(module, "has_ended", has_ended);
  define(module, "catch_up", catch_up);
  define(module, "watch_transfer", watch_transfer);
  define(module, "await_watched", await_watched);
}

}  // namespace symfuse::python
