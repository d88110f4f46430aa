#pragma once

#include "openshmem/address_space.h"

namespace symfuse::openshmem {

/// Collective. Makes the main program's global and static variables symmetric, if all PEs run the same program, and
/// returns their size. They stay in shared memory for good. If the program `has_threads`, their writes wait meanwhile.
int64_t share_globals(const Team& world, const Port& port, AddressSpace& memory, bool has_threads);

}  // namespace symfuse::openshmem
