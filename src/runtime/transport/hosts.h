#pragma once

#include <sys/types.h>

#include <array>
#include <span>
#include <vector>

#include "base/file_descriptor.h"
#include "runtime/bootstrap/bootstrap.h"

namespace symfuse::detail {

/// Where the PEs of a job run, as one of them sees it. A host name proves nothing: containers share one without
/// sharing memory, so what counts is the running kernel and its namespaces.
class Hosts {
 public:
  /// Collective over `peers`, which are the whole job. With `keep_apart`, a job that would need no network has
  /// no neighbours.
  Hosts(Bootstrap& peers, bool keep_apart);

  int pe() const { return pe_; }
  int pes() const { return static_cast<int>(cards_.size()); }

  /// Whether `pe` competes with this PE for cores and memory.
  bool same_machine(int pe) const { return cards_[pe].machine == cards_[pe_].machine; }

  /// Whether this PE shares memory with `pe`. It is its own neighbour.
  bool is_neighbour(int pe) const { return host_of_[pe] == host_of_[pe_]; }
  std::vector<int> neighbours() const;
  /// The PEs that only a network reaches.
  std::span<const int> others() const { return others_; }

  /// Whether no two of `pes` are each other's neighbours.
  bool are_all_apart(std::span<const int> pes) const;

  /// Whether the loopback interface reaches `pe`, or every PE.
  bool is_on_loopback_with(int pe) const {
    return same_machine(pe) && cards_[pe].network_namespace == cards_[pe_].network_namespace;
  }
  bool all_on_loopback() const;

  /// Whether `pe`'s process is known to have ended. Only one in this PID namespace can be. It costs a system call.
  bool has_ended(int pe) const;

  /// Has the kernel copy from the neighbour `pe`'s own memory. Returns false if it would not, or the PE has ended.
  bool read_memory(int pe, std::byte* dest, const std::byte* source, int64_t bytes) const;

 private:
  struct Card {
    std::array<char, 112> machine{};  ///< The kernel's boot id, or without /proc the host's name.
    ino_t pid_namespace = 0;
    ino_t network_namespace = 0;  ///< Abstract Unix sockets belong to it.
    uid_t user = 0;
    pid_t pid = 0;
  };

  static Card own_card();
  bool sees(int pe) const { return same_machine(pe) && cards_[pe].pid_namespace == cards_[pe_].pid_namespace; }

  int pe_;
  std::vector<Card> cards_;
  std::vector<int> host_of_;  ///< For each PE, the first of its neighbours.
  std::vector<int> others_;
  std::vector<FileDescriptor> pidfds_;  ///< Unlike a socket, a forked child cannot keep one looking alive.
};

}  // namespace symfuse::detail
