#pragma once

#include <memory>
#include <vector>

#include "job/attachment.h"
#include "job/caches.h"
#include "job/mirrors.h"
#include "job/node_kernels.h"
#include "job/products.h"
#include "job/recurrence.h"

namespace symfuse::llama {

/// A plan as one PE replays it: with that PE's own addresses, and ggml's graphs for its share of the nodes.
class BoundPlan {
 public:
  /// `kernels` may be null on a worker, if all nodes run on PE 0.
  BoundPlan(Plan plan, Team world, Mirrors& mirrors, NodeKernels* kernels);

  /// Reads the inputs that PE 0 has attached.
  void take_inputs(Attachment& attachment) const;
  void replay(Products& products, Caches& caches, Recurrence& recurrence) const;

 private:
  void bind(Address& address) const;
  void bind(Array& array) const { bind(array.data); }
  void bind(Queries& queries) const;
  void bind_step(Step& step);
  std::function<void()> prepare(const Compute& step, NodeKernels* kernels);
  bool leads() const { return world_.pe() == 0; }

  Plan plan_;
  const Team world_;
  const Mirrors& mirrors_;
  std::vector<std::shared_ptr<const Mapping>> scratch_;  ///< For each of the plan's.
  std::vector<std::function<void()>> graphs_;            ///< By step.
};

}  // namespace symfuse::llama
