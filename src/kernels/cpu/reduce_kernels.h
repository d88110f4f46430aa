#pragma once

// Element-wise reductions of several arrays, in their order, written once for all instruction sets.

#include <type_traits>

#include "kernels/cpu/simd.h"

namespace symfuse::detail {
namespace {

/// A format that is computed in as it is stored.
template <class Isa, class T>
struct Plain {
  using V = Vector<T, 4 * Isa::kLanes / sizeof(T)>;
  static constexpr int64_t kBytes = sizeof(T);

  SYMFUSE_INLINE static V read(const void* from, int64_t lanes) { return load_first<V>(from, lanes * kBytes); }
  SYMFUSE_INLINE static void write(void* to, V value, int64_t lanes) { std::memcpy(to, &value, lanes * kBytes); }
};

template <ReduceOp kOp, class V>
SYMFUSE_INLINE V apply(V a, V b) {
  if constexpr (kOp == ReduceOp::kSum) return a + b;
  if constexpr (kOp == ReduceOp::kProduct) return a * b;
  const V extreme = kOp == ReduceOp::kMin ? min(a, b) : max(a, b);  // It is `b` if either is NaN.
  if constexpr (std::is_floating_point_v<std::remove_cvref_t<decltype(a[0])>>) {
    return a != a ? a : extreme;  // NOLINT(misc-redundant-expression)
  }
  return extreme;
}

template <class In, class Out, ReduceOp kOp>
void reduce(std::byte* out, const std::byte* const* arrays, int64_t terms, int64_t count) {
  using V = decltype(In::read(out, 1));
  constexpr int64_t kLanes = sizeof(V) / sizeof(V{}[0]);
  const auto run = [=]<int kVectors>(int64_t first, int64_t lanes) __attribute__((always_inline)) {
    V results[kVectors];
    SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) results[v] =
        In::read(arrays[0] + (first + v * kLanes) * In::kBytes, lanes);
    for (int64_t term = 1; term < terms; ++term) {
      SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
        results[v] = apply<kOp>(results[v], In::read(arrays[term] + (first + v * kLanes) * In::kBytes, lanes));
      }
    }
    SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v)
        Out::write(out + (first + v * kLanes) * Out::kBytes, results[v], lanes);
  };
  int64_t done = 0;
  for (; done + 4 * kLanes <= count; done += 4 * kLanes) run.template operator()<4>(done, kLanes);
  for (; done + kLanes <= count; done += kLanes) run.template operator()<1>(done, kLanes);
  for (; done < count; ++done) run.template operator()<1>(done, 1);  // Short reductions care more for latency.
}

/// Sums and products of signed integers are done in `Wrapping`, their unsigned twin, which has the same bits.
template <class Format, class Wrapping = Format>
constexpr Reductions reductions() {
  return {{reduce<Wrapping, Wrapping, ReduceOp::kSum>, reduce<Wrapping, Wrapping, ReduceOp::kProduct>,
           reduce<Format, Format, ReduceOp::kMin>, reduce<Format, Format, ReduceOp::kMax>}};
}

template <class Isa, class T>
constexpr Reductions integer_reductions() {
  return reductions<Plain<Isa, T>, Plain<Isa, std::make_unsigned_t<T>>>();
}

template <class Isa>
constexpr ReduceKernels reduce_kernels() {
  return {{reductions<Fp32<Isa>>(), reductions<Fp16<Isa>>(), reductions<Bf16<Isa>>(), reductions<Plain<Isa, double>>(),
           integer_reductions<Isa, std::int8_t>(), integer_reductions<Isa, std::uint8_t>(),
           integer_reductions<Isa, std::int16_t>(), integer_reductions<Isa, std::uint16_t>(),
           integer_reductions<Isa, std::int32_t>(), integer_reductions<Isa, std::uint32_t>(),
           integer_reductions<Isa, std::int64_t>(), integer_reductions<Isa, std::uint64_t>()}};
}

}  // namespace
}  // namespace symfuse::detail
