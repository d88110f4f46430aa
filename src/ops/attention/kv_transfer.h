#pragma once

// Moves rows between the caller's arrays and the slots of a cache.

#include "ops/attention/kv_store.h"
#include "runtime/collective.h"

namespace symfuse::detail {

/// `k` and `v` are [rows, KV heads, size or bytes]. A latent cache has no `v`.
template <class View>
struct KvArrays {
  const HeadFormat& format;
  const View& k;
  const View& v;
};

/// Into this PE's slots of `rows`, which have been placed.
void write_slots(Collective& call, const KvStore& store, Indices rows, const KvArrays<ConstTensorView>& arrays);

/// Collective: from the slots of all PEs.
void read_slots(Collective& call, const KvStore& store, Indices rows, const KvArrays<TensorView>& arrays);

void copy_slots(Collective& call, const KvStore& store, Indices to, Indices from);

}  // namespace symfuse::detail
