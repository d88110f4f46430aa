#pragma once

#include <mutex>
#include <utility>

#include "job/model_shard.h"
#include "job/watchdog.h"

namespace symfuse::llama {

/// A factor for each expert, of the gate, up and down, where they have any.
using Factors = std::array<std::span<const float>, 3>;

/// PE 0: gives orders, and takes its part in them on llama.cpp's OpenMP threads. A process has one, for all of its
/// models. The job starts with the first weights, and ends with the process.
class Leader {
 public:
  /// The leader, for one thread at a time.
  class Turn {
   public:
    /// llama.cpp has `threads` for this work. By default there is one for each of PE 0's cores.
    explicit Turn(int threads = 0);
    Leader* operator->() const { return leader_; }
    Leader& operator*() const { return *leader_; }

   private:
    std::unique_lock<std::mutex> lock_;
    Leader* leader_;
  };

  const Team& world() const { return shard_.world(); }
  std::optional<int> pe_without_kernels() const { return shard_.pe_without_kernels(); }
  /// Those of this turn.
  int threads() const { return threads_; }
  Id new_id() { return next_id_++; }

  /// Whether a dense matrix of this size repays the exchange that slicing it takes, which over a network is slow.
  bool is_worth_slicing(int64_t bytes) const;

  /// To fill for the next order.
  Attachment& attachment() {
    shard_.attachment().reset();
    has_attachment_ = true;
    return shard_.attachment();
  }

  template <class Kind, class... Data>
  auto give(const Kind& order, const Data&... data) -> decltype(std::declval<ModelShard>().execute(order, data...)) {
    try {
      if (!std::exchange(has_attachment_, false)) shard_.attachment().reset();
      Order sent = order;
      shard_.announce(sent);
      return shard_.execute(order, data...);
    } catch (const std::exception&) {
      watchdog_.check_job();
      throw;
    }
  }

  /// Makes the layer, unless it is there already.
  void fuse(const Fuse& layer, const Biases& biases, const Factors& factors);
  void drop(Id id);

 private:
  Leader(const Team& world, NodeKernels& kernels) : kernels_(kernels), watchdog_(world), shard_(world, &kernels) {}

  NodeKernels& kernels_;
  Watchdog watchdog_;
  ModelShard shard_;
  int threads_ = 1;
  Id next_id_ = 0;
  bool has_attachment_ = false;
  std::map<Id, Fuse> fused_;
};

/// Runs `step` with the leader as something is freed, and lets nothing be thrown. If the job has ended, that has been
/// reported, and the workers' memory has gone with it.
void tidy_up(const std::function<void(Leader&)>& step) noexcept;

}  // namespace symfuse::llama
