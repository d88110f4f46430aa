#pragma once

#include <exception>
#include <memory>

#include "base/errors.h"
#include "openshmem/address_space.h"
#include "openshmem/ending.h"
#include "openshmem/environment.h"
#include "openshmem/heap.h"
#include "openshmem/held_writes.h"
#include "openshmem/routine.h"
#include "openshmem/teams.h"
#include "symfuse/openshmem/shmem/setup.h"

namespace symfuse::openshmem {

using detail::require;

/// The words of a PE that the library's other PEs use.
struct Control {
  alignas(2 * detail::kCacheLine) std::uint32_t asleep;      ///< Set by a wait for the program's flags.
  alignas(2 * detail::kCacheLine) std::uint32_t finalizing;  ///< How many other PEs are in shmem_finalize.
};

/// All that exists between shmem_init and shmem_finalize.
struct Library {
  /// Collective.
  Library(const Environment& asked, int level);

  /// Null unless `of` is mapped.
  Control* control(int of) const { return reinterpret_cast<Control*>(controls.peers[of]); }

  const Environment environment;
  const int thread_level;
  const bool had_threads = has_other_threads();  ///< Before the job started its own.
  const Team world;
  const int pe = world.pe();
  const int pes = world.size();
  const Port port{world};
  const Area controls{world, port, sizeof(Control)};
  const bool threads_anywhere;  ///< Whether any PE has SHMEM_THREAD_MULTIPLE.
  AddressSpace memory;
  const int64_t global_bytes;
  Heap heap{world, port, memory};
  Teams teams;
  std::unique_ptr<Watcher> watcher;
};

/// Null before shmem_init, after shmem_finalize and in a forked child.
extern Library* running;

/// Throws an error that says which.
[[noreturn]] void refuse_outside_job();

/// Runs a routine's `body` on the library. An error ends the job.
template <class Body>
[[gnu::always_inline]] inline auto enter(const char* routine, const Body& body) {
  try {
    if (running == nullptr) refuse_outside_job();
    return body(*running);
  } catch (const std::exception& error) {
    end_with(routine, error);
  }
}

/// A routine's name without the p of the profiling interface.
inline const char* unprofiled(const char* routine) { return routine + (routine[0] == 'p' ? 1 : 0); }

/// The size of an array, which the program may have given a negative length.
inline std::size_t bytes_of(std::size_t count, std::size_t size) {
  std::ptrdiff_t bytes = 0;
  if (__builtin_mul_overflow(count, size, &bytes)) {
    detail::fail(ErrorCode::kInvalidArgument, "{} elements of {} bytes overflow the address space", +count, +size);
  }
  return bytes;
}

template <class T>
T& output(T* pointer, const char* name) {
  require(pointer != nullptr, "{} is a null pointer", name);
  return *pointer;
}

}  // namespace symfuse::openshmem
