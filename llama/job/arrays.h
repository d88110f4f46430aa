#pragma once

// What the steps of a plan share. Addresses are this PE's own.

#include <functional>
#include <vector>

#include <symfuse/team.h>

#include "job/plan.h"

namespace symfuse::llama {

/// Of an array with contiguous rows, with its axes from the outermost on.
ConstTensorView view_of(const Array& array);

/// Collective. Each PE has `parts(pe)` times `unit` bytes of `data`, in the order of the PEs, and gets the others'.
void gather_in_place(const Team& team, void* data, int64_t unit, const std::function<int64_t(int pe)>& parts);

/// Collective. The value of each PE.
std::vector<int64_t> from_every_pe(const Team& team, std::uint64_t value);

/// It never shrinks, since growing again would fill it with zeros.
template <class T>
T* make_room(std::vector<T>& buffer, int64_t count) {
  if (std::ssize(buffer) < count) buffer.resize(count);
  return buffer.data();
}

}  // namespace symfuse::llama
