#include "runtime/transport/board.h"

#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <array>
#include <csignal>
#include <fstream>
#include <numeric>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

/// Two processes can share memory and watch each other if these are equal.
struct Neighbourhood {
  std::array<char, 40> boot_id{};
  ino_t pid_namespace = 0;
  ino_t network_namespace = 0;  ///< Abstract Unix sockets belong to it.

  bool operator==(const Neighbourhood&) const = default;
};

struct Card {
  Neighbourhood neighbourhood;
  pid_t pid = 0;
};

ino_t inode_of(const char* path) {
  struct stat status {};
  return ::stat(path, &status) == 0 ? status.st_ino : 0;
}

Card own_card() {
  Card card{{{}, inode_of("/proc/self/ns/pid"), inode_of("/proc/self/ns/net")}, ::getpid()};
  std::ifstream("/proc/sys/kernel/random/boot_id").read(card.neighbourhood.boot_id.data(), 36);
  return card;
}

}  // namespace

Board::Board(Bootstrap& peers, Mapper& mapper) : pe_(peers.rank()) {
  const std::vector<Card> cards = peers.all_gather(own_card());
  peers.together([&] {
    require(cards[pe_].neighbourhood == cards[0].neighbourhood,
            "it is not on PE 0's host, or not in its PID and network namespaces; a job runs on one host");
    for (const Card& card : cards) {
      processes_.push_back({card.pid, FileDescriptor(static_cast<int>(::syscall(SYS_pidfd_open, card.pid, 0)))});
      if (!processes_.back().pidfd && errno == EMFILE) fail_system(fmt::format("watch {} PEs", cards.size()));
    }
  });
  std::vector<int> everyone(cards.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  pages_ = share_memory(peers, everyone, sizeof(Page), "the job's control pages", mapper);
}

Presence Board::presence(int pe) const {
  const Process& process = processes_[pe];
  pollfd exit{process.pidfd.get(), POLLIN, 0};
  // Without pidfds (before Linux 5.3, or in some sandboxes) a death shows once the process has been reaped.
  const bool ended = process.pidfd ? ::poll(&exit, 1, 0) > 0 : ::kill(process.pid, 0) != 0 && errno == ESRCH;
  if (const Presence goodbye = page(pe).goodbye.load(); goodbye != Presence::kPresent) return goodbye;
  return ended ? Presence::kDied : Presence::kPresent;
}

void Board::leave(Presence how) {
  page(pe_).goodbye.store(how);
  ring_all();
}

Error Board::fail(const Error& error) {
  const std::lock_guard lock(failing_);
  if (!failed()) {
    page(pe_).error = ErrorRecord(error);
    int none = 0;
    page(0).first_to_fail.compare_exchange_strong(none, pe_ + 1);
    ring_all();
  }
  return failure();
}

Error Board::failure() const { return page(page(0).first_to_fail.load() - 1).error.to_error(); }

void Board::ring_all() const {
  for (int pe = 0; pe < pes(); ++pe) doorbell(pe).ring();
}

}  // namespace symfuse::detail
