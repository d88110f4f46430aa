#pragma once

#include <functional>

#include "symfuse/export.h"
#include "symfuse/team.h"

namespace symfuse {

/// Calls `body` on up to `threads` threads at once, and returns when all of those calls have, as an OpenMP parallel
/// region does. `body` does not throw, and any one call of it can do all the work.
using ForkJoin = std::function<void(int threads, const std::function<void()>& body)>;

/// From now on, this PE's operators in `team`'s job run on the program's own threads. Two pools that take turns on the
/// same cores slow each other down, since each spins while it waits for more work. An empty function goes back to the
/// library's threads. Large collectives use them too, if they come from the thread that called this. Not collective.
SYMFUSE_API void use_threads(const Team& team, ForkJoin fork_join);

/// Moves the calling thread onto this PE's cores until the job ends, unless `InitOptions::bind` is off. A thread of
/// `use_threads` is moved when it first takes part in an operator; this is for any other.
SYMFUSE_API void bind_thread(const Team& team);

/// With OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY, OpenMP confines the main thread to one core, and the processes
/// that it starts inherit that. This gives the calling thread all of OpenMP's places. Only a program that starts PEs
/// needs it: `init` and `machine_info` see through the binding by themselves.
SYMFUSE_API void undo_openmp_binding();

}  // namespace symfuse
