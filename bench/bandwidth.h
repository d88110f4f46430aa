#pragma once

#include "harness.h"

namespace bench {

/// Ways to read `bytes` that are in no cache, on this PE's threads. Each counts as `work`. The fastest is the ceiling.
Peers streaming_reads(const symfuse::Team& world, int64_t bytes, double work);

}  // namespace bench
