#pragma once

#include <array>
#include <span>

#include "harness.h"

namespace bench {

/// One logical CPU of each of two cores.
using CorePair = std::array<int, 2>;

/// The first two cores that the calling thread may use. Throws if it has only one.
CorePair first_two_cores();

/// Confines the calling thread to these CPUs.
void run_on(std::span<const int> cpus);

/// The seconds that a cache line takes from one core to the other and back. Both must be idle.
double round_trip(const CorePair& cores);

/// The numbers of the rounds, given a round trip for each, in a group for each distance, the nearest first. While a
/// virtual machine runs, its two cores may share a physical core, or a cache, or neither.
std::vector<std::vector<std::size_t>> group_by_distance(const Samples& round_trips);

}  // namespace bench
