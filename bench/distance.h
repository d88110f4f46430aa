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

/// The same between the cores of PEs 0 and 1, through `line` on PE 0, which they must map. Collective; all PEs get the
/// same figure.
double round_trip(const symfuse::Team& world, const symfuse::Symmetric<int>& line);

/// Takes up to `naps` naps, after each of which a virtual machine's cores may run elsewhere, until they are at the
/// distance that fewer of the `earlier` round trips have. Returns the last round trip. Collective.
double seek_rarer_distance(const symfuse::Team& world, const symfuse::Symmetric<int>& line, const Samples& earlier,
                           int naps);

/// A line goes to a core that shares a cache and back in 40 to 130 ns, and to any other in 230 ns or more. The two
/// cores of a virtual machine change from one to the other while it runs.
inline bool are_distant(double round_trip) { return round_trip > 180e-9; }

/// Prints a comparison once for the rounds in which the cores were near, and once for the rest, if there are any.
void print_by_distance(const Comparison& all);

}  // namespace bench
