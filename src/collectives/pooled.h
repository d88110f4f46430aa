#pragma once

// One thread cannot fill a memory bus, so the copies and sums of a large collective run on the PE's pool. Any other
// stays on the calling thread, and wakes no worker.

#include "base/copy.h"
#include "collectives/flow.h"
#include "runtime/collective.h"

namespace symfuse::detail {

inline bool is_large(const Collective& call, const Flow& flow) { return flow.longest * call.size() >= 2 * kMiB; }

/// `consume(offset, parts)`.
void consume_on_pool(const Collective& call, const Flow& flow, Consume consume, int64_t offset,
                     std::span<const std::span<const std::byte>> parts);

/// `copy_bytes`, between places that are the same or apart.
void copy_on_pool(const Collective& call, std::byte* dest, const std::byte* source, int64_t bytes, int64_t total);

}  // namespace symfuse::detail
