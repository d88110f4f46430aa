#pragma once

#include "base/affinity.h"

namespace symfuse::detail {

/// The CPUs that the calling thread may use, as if OpenMP had not bound it.
///
/// With OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY, an OpenMP runtime cuts the process's CPUs into *places*, and
/// confines the main thread to the first. GNU's does so when it is loaded, before any of the program has run. All
/// threads and processes that the program then starts inherit that one place.
CpuSet usable_cpus();

}  // namespace symfuse::detail
