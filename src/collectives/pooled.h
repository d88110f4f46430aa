#pragma once

// One thread cannot fill a memory bus, so the copies and sums of a large collective run on the PE's pool. Any other
// stays on the calling thread, and wakes no worker.

#include "base/copy.h"
#include "collectives/flow.h"
#include "runtime/collective.h"

namespace symfuse::detail {

inline bool is_large(const Collective& call, const Flow& flow) { return flow.longest * call.size() >= 2 * kMiB; }

/// How to write an output of `bytes`: its reader should find it in the cache, unless it would not stay there.
inline Stores stores_for_output(const Collective& call, int64_t bytes) {
  return stores_for(bytes, std::max(kStreamingBytes, call.job().pool().caches().l3 * 3 / 4));
}

/// Cuts [0, bytes) of each of a flow's pieces into a share for each thread.
void share_out(const Collective& call, const Flow& flow, int64_t bytes, FunctionRef<void(Range share)> body);

/// `consume(offset, parts)`, where no part is longer than `bytes`.
void consume_on_pool(const Collective& call, const Flow& flow, Consume consume, int64_t offset, int64_t bytes,
                     PartFrom parts);

/// `copy_bytes`, between places that are the same or apart.
void copy_on_pool(const Collective& call, std::byte* dest, const std::byte* source, int64_t bytes, Stores stores);

}  // namespace symfuse::detail
