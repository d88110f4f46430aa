#pragma once

// What the steps of a plan share. Addresses are this PE's own.

#include <functional>
#include <vector>

#include <symfuse/team.h>

#include "job/plan.h"

namespace symfuse::llama {

/// Of an array with contiguous rows, with its axes from the outermost on.
ConstTensorView view_of(const Array& array);

/// Of ids [slots, tokens]. It is -1 for an empty slot, and throws if it is none of the `experts`.
std::int32_t expert_at(const Array& ids, int64_t token, int64_t slot, int64_t experts);
/// Of routing weights [1, slots, tokens]. Without data they are all 1.
float weight_at(const Array& weights, int64_t token, int64_t slot);

/// Collective. Each PE has `parts(pe)` times `unit` bytes of `data`, in the order of the PEs, and gets the others'.
void gather_in_place(const Team& team, void* data, int64_t unit, const std::function<int64_t(int pe)>& parts);

/// Collective. Each PE has `bytes` at `data`. On PE 0, those of the workers then follow its own.
void gather_to_leader(const Team& team, std::byte* data, int64_t bytes);

/// Collective. The value of each PE.
std::vector<int64_t> from_every_pe(const Team& team, std::uint64_t value);

/// It never shrinks, since growing again would fill it with zeros.
template <class T>
T* make_room(std::vector<T>& buffer, int64_t count) {
  if (std::ssize(buffer) < count) buffer.resize(count);
  return buffer.data();
}

}  // namespace symfuse::llama
