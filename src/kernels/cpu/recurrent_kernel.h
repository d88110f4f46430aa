#pragma once

// One token of a recurrent layer. The rows of the state do not depend on each other. The delta rule first takes from
// each value what the state *recalls* for its key. A scan adds the value as it is.

#include "kernels/cpu/simd.h"

namespace symfuse::detail {
namespace {

/// Several rows share each load of the token, and hide the latency of each other's sums.
template <class Isa, bool kRecalls, int kRows>
SYMFUSE_INLINE void update_rows(float* state, int64_t first, const StateToken& token) {
  using F32 = typename Isa::F32;
  using Floats = Fp32<Isa>;
  const int64_t size = token.size;
  const float* const k = token.k;
  const float* const q = token.q;
  const float* const decays = token.decays;
  float* const rows = state + first * size;

  F32 recalled[kRows] = {};
  for_each_vector<Isa::kLanes>(kRecalls ? size : 0, [&](int64_t i, int64_t lanes) {
    const F32 key = Floats::read(k + i, lanes) * Floats::read(decays + i, lanes);
    SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
      recalled[row] = Isa::multiply_add(Floats::read(rows + row * size + i, lanes), key, recalled[row]);
    }
  });
  F32 change[kRows];
  SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
    change[row] = splat<F32>((token.v[first + row] - sum_of_lanes(recalled[row])) * token.beta);
  }

  F32 read_out[kRows] = {};
  for_each_vector<Isa::kLanes>(size, [&](int64_t i, int64_t lanes) {
    const F32 key = Floats::read(k + i, lanes);
    const F32 query = Floats::read(q + i, lanes);
    const F32 decay = Floats::read(decays + i, lanes);
    SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
      const F32 next = Isa::multiply_add(change[row], key, Floats::read(rows + row * size + i, lanes) * decay);
      Floats::write(rows + row * size + i, next, lanes);
      read_out[row] = Isa::multiply_add(next, query, read_out[row]);
    }
  });
  SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
    token.out[first + row] = sum_of_lanes(read_out[row]) * token.scale;
  }
}

template <class Isa, bool kRecalls>
[[gnu::flatten]] void update_state(float* state, int64_t first, int64_t end, const StateToken& token) {
  constexpr int kRows = 4;
  for (; first + kRows <= end; first += kRows) update_rows<Isa, kRecalls, kRows>(state, first, token);
  for (; first < end; ++first) update_rows<Isa, kRecalls, 1>(state, first, token);
}

}  // namespace
}  // namespace symfuse::detail
