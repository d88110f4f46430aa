#pragma once

// Finds what a graph does with the KV cache. llama.cpp writes a layer's attention as
//
//     SET_ROWS(keys, k, cells), SET_ROWS(values, v, cells)
//     FLASH_ATTN_EXT(q, a view of keys, a view of values or of keys again, mask, sinks, lists of cells)

#include <map>

#include "backend/cells.h"
#include "backend/resident.h"

namespace symfuse::llama {

/// A layer whose keys and values the graph uses in that way alone.
struct CachedAttention {
  Resident* keys;
  Resident* values;  ///< Null if it is latent.
  MakeCache shape;   ///< But for the id.
  CellMask mask;
  bool narrows_mask;                           ///< Whether attention takes a mask that the graph computes from that.
  std::array<const ggml_tensor*, 2> stores{};  ///< Of the keys and the values. A graph may only read.
  std::vector<const ggml_tensor*> attends;     ///< Several layers may share one cache.
};

struct CacheUses {
  std::vector<CachedAttention> attended;
  /// Nodes that write to a cache which nothing in the graph reads.
  std::vector<const ggml_tensor*> lone_stores;
  /// The tensors that ggml's kernels need whole.
  std::vector<Resident*> at_home;
  /// Why ggml's kernels have to attend to any of those. Empty if they do not.
  std::string reason;
};

CacheUses find_cache_uses(const ggml_cgraph& graph);

/// Whether a node is attention that our operator can run on ordinary arrays.
bool is_attention_on_arrays(const ggml_tensor& node);

/// Without the mask.
Queries queries_of(const ggml_tensor& attention);

}  // namespace symfuse::llama
