#pragma once

#include "backend/attention_nodes.h"
#include "backend/buffer.h"
#include "backend/plan_builder.h"

namespace symfuse::llama {

/// A plan, and what PE 0 does before and after each replay of it.
struct CompiledGraph : PlanBuilder::Result {
  /// The layers that share a `CacheAccess`.
  struct Access {
    Cells* cells;
    CellMask mask;
    bool narrows_mask;
    std::array<const ggml_tensor*, 2> written;  ///< The inputs with the keys' and the values' cells, or null.
    std::vector<CacheLayer*> layers;
  };

  std::vector<Access> accesses;
  std::vector<const ggml_tensor*> lone_stores;
  std::vector<Resident*> at_home;
  std::vector<std::pair<Resident*, StateRows>> split_states;
  std::vector<std::pair<Resident*, Role>> copied;  ///< Matrices whose packed copies it multiplies.
  /// Why ggml's kernels run attention on a cache. Empty if they do not.
  std::string slow_attention;
};

/// Also makes the layers and the caches that the graph is the first to need.
CompiledGraph compile(Leader& leader, const ggml_cgraph& graph, Face face);

}  // namespace symfuse::llama
