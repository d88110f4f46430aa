#pragma once

#include "job/bound_plan.h"
#include "job/orders.h"

namespace symfuse::llama {

/// One PE's part of all models, and how it carries out each order. All PEs run the same code. PE 0 adds the data, and
/// the workers leave those arguments out.
class ModelShard {
 public:
  /// Collective. `world` has no deadline, since workers may wait for an order for any length of time. A worker may
  /// have no `kernels`.
  ModelShard(const Team& world, NodeKernels* kernels);

  const Team& world() const { return world_; }
  bool spans_hosts() const { return spans_hosts_; }
  /// The first PE that lacks PE 0's build of ggml. If there is one, only PE 0 may run ggml's nodes.
  std::optional<int> pe_without_kernels() const { return pe_without_kernels_; }

  /// What goes with the next order, or came with the last.
  Attachment& attachment() { return attachment_; }
  /// Collective. PE 0 sends `order` with its attachment, and the others wait for it as long as that takes.
  void announce(Order& order);

  void execute(const Reserve& order) const;
  void execute(const Pack& order, const std::byte* rows = nullptr) { weights_.pack(order, rows, attachment_); }
  void execute(const Unpack& order, std::byte* rows = nullptr) { weights_.unpack(order, rows); }
  void execute(const Fuse& order, const Biases& biases = {}) { weights_.fuse(order, biases, attachment_); }
  void execute(const RunLayer& order, const RunLayer::Tokens& tokens = {});
  void execute(const Drop& order);
  void execute(const Lock& order) const;
  std::vector<int64_t> execute(const Tally& order) const;
  void execute(const MakeCache& order) { caches_.make(order); }
  void execute(const PutRows& order) { caches_.put(order, attachment_); }
  const Caches::Rows& execute(const GetRows& order) { return caches_.get(order, attachment_); }
  void execute(const Mirror& order);
  void execute(const CollectState& order);
  void execute(const Unmirror& order) { mirrors_.drop_within(order.buffer); }
  void execute(const Replay& order);

 private:
  void install(const Replay& order);

  const Team world_;
  NodeKernels* const kernels_;
  Weights weights_;
  const bool spans_hosts_;
  const std::vector<int> sharing_memory_;  ///< The PEs that draw on the same free memory as this one.
  const std::optional<int> pe_without_kernels_;
  Products products_;
  Caches caches_;
  Recurrence recurrence_;
  Mirrors mirrors_;
  std::map<Id, BoundPlan> plans_;
  Attachment attachment_;
};

}  // namespace symfuse::llama
