#pragma once

#include <mutex>
#include <set>

#include "job/share.h"
#include "job/watchdog.h"

namespace symfuse::llama {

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

   private:
    std::unique_lock<std::mutex> lock_;
    Leader* leader_;
  };

  const Team& world() const { return share_.world(); }

  void reserve(const Reserve& order) { give(order); }
  /// Whether a dense matrix of this size stays whole on PE 0.
  bool keeps_whole(int64_t bytes) const;
  /// Chooses the id, and for a dense matrix whether to slice it.
  WeightId pack(Pack order, const std::byte* rows, int64_t expert_stride);
  void drop(WeightId id);
  std::vector<int64_t> bytes_by_pe() { return give(Tally{}); }

  /// At most `Multiply::kMost`.
  void multiply(std::span<const WeightId> ids, std::span<const TensorView> outs, const ConstTensorView& x);
  void multiply(const MultiplyRouted& order, const Routed& call) { give(order, call); }
  /// Makes the layer when it first meets it.
  void forward(const Fuse& layer, const Biases& biases, const Routed& call);

 private:
  explicit Leader(const Team& world);

  template <class Kind, class... Data>
  auto give(const Kind& order, const Data&... data) -> decltype(std::declval<Share>().obey(order, data...)) {
    try {
      Order sent = order;
      share_.announce(sent);
      return share_.obey(order, data...);
    } catch (const std::exception&) {
      watchdog_.check_job();
      throw;
    }
  }

  Watchdog watchdog_;
  Share share_;
  int threads_ = 1;
  WeightId next_id_ = 0;
  std::set<WeightId> kept_here_;
  std::map<WeightId, Fuse> fused_;
};

}  // namespace symfuse::llama
