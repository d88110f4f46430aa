#pragma once

// Fills the table for one instruction set. Beyond `Vectors`, an `Isa` provides:
//
//   sign_extend(v)               16-bit or 32-bit lanes as 32-bit ones
//   with_sign(magnitude, bits)   -magnitude where `bits` is negative, else magnitude, which is 0 where `bits` is
//   lanes_below(a, b)            the set of lanes in which a < b, as bits
//   list_lanes(set)              a `LaneList` of such a set

#include "kernels/cpu/topk/scoring.h"
#include "kernels/cpu/topk/select.h"

namespace symfuse::detail {
namespace {

template <class Isa>
constexpr TopkKernels topk_table() {
  static_assert(Network<ShortVector<Isa>>::kMinCount <= SelectArrays::kMinCapacity);
  return {.make_keys = {make_keys<Isa, std::int32_t, 0x7f800000>, make_keys<Isa, std::int16_t, 0x7c00>,
                        make_keys<Isa, std::int16_t, 0x7f80>},
          .select = select<Isa>,
          .widen = widen_positions<Isa>,
          .softmax = softmax<Isa>,
          .sigmoid = sigmoid<Isa>};
}

}  // namespace
}  // namespace symfuse::detail
