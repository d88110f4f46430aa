#pragma once

// What the collectives share: who takes part, and their arrays as the runtime knows them.

#include "openshmem/library.h"

namespace symfuse::openshmem {

/// A team, or an active set if there is none.
struct Members {
  Members(shmem_team_t handle) : team(handle) {}
  Members(int start, int log_stride, int size, long* sync) : set{start, log_stride, size, sync}, is_set(true) {}

  shmem_team_t team = SHMEM_TEAM_INVALID;
  struct ActiveSet {
    int start;
    int log_stride;
    int size;
    long* sync;
  } set{};
  bool is_set = false;
};

/// Collective. Lends `body` a team of the set's PEs.
void with_team_for(Library& library, const char* routine, const Members::ActiveSet& set,
                   detail::FunctionRef<void(const Team&)> body);

/// Runs a collective routine's `body` on the runtime's team, and returns the routine's result.
template <class Body>
int collectively(Call call, const Members& members, const Body& body) {
  enter(call.routine, [&](Library& library) {
    if (!members.is_set) return body(library, *library.teams[members.team].team);
    with_team_for(library, call.routine, members.set, [&](const Team& team) { body(library, team); });
  });
  return 0;
}

/// The address in the world's heap, where peers can read an array in place. A global variable has another.
inline std::byte* in_heap(Place place) {
  return (place.area->writable() ? place.area->array.data() : place.area->addresses.data()) + place.offset;
}

inline std::span<const std::byte> source_array(const Library& library, const void* source, std::size_t bytes) {
  return {bytes == 0 ? nullptr : in_heap(library.memory.readable(source, bytes)), bytes};
}

inline std::span<std::byte> dest_array(const Library& library, void* dest, std::size_t bytes) {
  return {bytes == 0 ? nullptr : in_heap(library.memory.writable(dest, bytes)), bytes};
}

inline TensorView view(std::span<std::byte> bytes, DType type = DType::kUInt8) {
  return {bytes.data(), type, {std::ssize(bytes) / size_of(type)}};
}

inline ConstTensorView view(std::span<const std::byte> bytes, DType type = DType::kUInt8) {
  return {bytes.data(), type, {std::ssize(bytes) / size_of(type)}};
}

}  // namespace symfuse::openshmem

/// The X of a family for active sets: the routine is its team-based twin.
#define SYMFUSE_DEFINE_FOR_SET(result, T, name, generic, parameters, arguments)                          \
  SYMFUSE_IMPLEMENT(result, shmem##name, parameters) {                                                   \
    do ##generic<T>(Call{__func__}, {PE_start, logPE_stride, PE_size, pSync}, SYMFUSE_UNPACK arguments); \
  }
