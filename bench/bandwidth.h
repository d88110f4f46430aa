#pragma once

#include <vector>

#include "harness.h"

namespace bench {

/// Ways to read memory that is in no cache, on `threads`. Their work is in GB, and the fastest is the ceiling.
std::vector<Contender> streaming_reads(int threads);

}  // namespace bench
