#pragma once

#include <sys/types.h>

#include "cold_layers.h"
#include "distance.h"

namespace bench {

/// One side of a comparison between jobs of different sizes: a job on two cores, whose PEs are child processes. All of
/// their threads sleep except during `sample`, so several sides can take turns on those cores.
class Side {
 public:
  /// Starts 1 PE of two threads or 2 PEs of one, and returns when each has run `prepare`. The caller has one thread.
  Side(const CorePair& cores, int pes, const std::function<Sampler(const symfuse::Team&)>& prepare);

  /// Each PE's sample.
  std::vector<Sample> sample(int64_t tokens, int calls) const;

 private:
  /// Ends when its socket does.
  struct Child {
    Child(pid_t pid, int socket) : pid(pid), socket(socket) {}
    Child(const Child&) = delete;
    Child& operator=(const Child&) = delete;
    ~Child();

    pid_t pid;
    int socket;
  };

  void relay_all_gathers() const;
  void wait_until_asleep() const;

  std::vector<std::unique_ptr<Child>> children_;
};

}  // namespace bench
