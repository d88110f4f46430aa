#include "runtime/transport/hosts.h"

#include <poll.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <bitset>
#include <csignal>
#include <fstream>
#include <map>
#include <numeric>
#include <tuple>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

ino_t inode_of(const char* path) {
  struct stat status {};
  return ::stat(path, &status) == 0 ? status.st_ino : 0;
}

}  // namespace

Hosts::Card Hosts::own_card() {
  Card card{{}, inode_of("/proc/self/ns/pid"), inode_of("/proc/self/ns/net"), ::geteuid(), ::getpid()};
  if (!std::ifstream("/proc/sys/kernel/random/boot_id").read(card.machine.data(), 36)) {
    ::gethostname(card.machine.data(), card.machine.size() - 1);
  }
  return card;
}

Hosts::Hosts(Bootstrap& peers, bool keep_apart)
    : pe_(peers.rank()), cards_(peers.all_gather(own_card())), pidfds_(cards_.size()) {
  std::map<std::tuple<decltype(Card::machine), ino_t, ino_t, uid_t>, int> firsts;
  for (int pe = 0; pe < pes(); ++pe) {
    const Card& card = cards_[pe];
    host_of_.push_back(
        firsts.try_emplace({card.machine, card.pid_namespace, card.network_namespace, card.user}, pe).first->second);
  }
  if (keep_apart && firsts.size() == 1) std::iota(host_of_.begin(), host_of_.end(), 0);
  for (int pe = 0; pe < pes(); ++pe) {
    if (!is_neighbour(pe)) others_.push_back(pe);
  }
  peers.together([&] {
    for (int pe = 0; pe < pes(); ++pe) {
      if (!sees(pe)) continue;
      constexpr int kPidfdOpen = 434;  // On every architecture. The portable wheel's headers are too old to name it.
      pidfds_[pe] = FileDescriptor(static_cast<int>(::syscall(kPidfdOpen, cards_[pe].pid, 0)));
      if (!pidfds_[pe] && errno == EMFILE) fail_system(fmt::format("watch {} PEs", pes()));
    }
  });
}

std::vector<int> Hosts::neighbours() const {
  std::vector<int> found;
  for (int pe = 0; pe < pes(); ++pe) {
    if (is_neighbour(pe)) found.push_back(pe);
  }
  return found;
}

bool Hosts::are_all_apart(std::span<const int> pes) const {
  std::bitset<kMaxPes> hosts;
  for (const int pe : pes) hosts.set(host_of_[pe]);
  return hosts.count() == pes.size();
}

bool Hosts::all_on_loopback() const {
  for (int pe = 0; pe < pes(); ++pe) {
    if (!is_on_loopback_with(pe)) return false;
  }
  return true;
}

bool Hosts::has_ended(int pe) const {
  if (!sees(pe)) return false;
  pollfd exit{pidfds_[pe].get(), POLLIN, 0};
  // Without pidfds (before Linux 5.3, or in some sandboxes) a death shows once the process has been reaped.
  return pidfds_[pe] ? ::poll(&exit, 1, 0) > 0 : ::kill(cards_[pe].pid, 0) != 0 && errno == ESRCH;
}

bool Hosts::read_memory(int pe, std::byte* dest, const std::byte* source, int64_t bytes) const {
  if (cards_[pe].pid_namespace == 0) return false;  // Without /proc, its number may mean another process here.
  const iovec to{dest, static_cast<std::size_t>(bytes)};
  const iovec from{const_cast<std::byte*>(source), to.iov_len};
  // A process that has ended may have left its number to another.
  return ::process_vm_readv(cards_[pe].pid, &to, 1, &from, 1, 0) == bytes && !has_ended(pe);
}

}  // namespace symfuse::detail
