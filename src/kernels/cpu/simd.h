#pragma once

// The vocabulary of the kernels: the compiler's vector types, at the width of an instruction set. An `Isa` derives
// from `Vectors` and adds the few operations that C++ operators cannot express.
//
// Everything here has internal linkage, since each instruction set compiles it with different flags.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "base/float_bits.h"
#include "kernels/cpu/kernel_table.h"

#define SYMFUSE_INLINE [[gnu::always_inline]] inline
#ifdef SYMFUSE_ROLLED_KERNELS  // Under a sanitizer or an emulator, where unrolled ones take minutes to compile.
#define SYMFUSE_UNROLL
#define SYMFUSE_UNROLL_BY_8
#else
#define SYMFUSE_UNROLL _Pragma("GCC unroll 32")
#define SYMFUSE_UNROLL_BY_8 _Pragma("GCC unroll 8")
#endif

namespace symfuse::detail {
namespace {

template <class T, int kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kLanes)));  // NOLINT(modernize-use-using): GCC needs typedef.
};

template <class T, int kLanes>
using Vector = typename VectorOf<T, kLanes>::Type;

template <class V>
SYMFUSE_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
SYMFUSE_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

/// The first `bytes` of a vector; the rest is zero.
template <class V>
SYMFUSE_INLINE V load_first(const void* from, int64_t bytes) {
  V value{};
  std::memcpy(&value, from, bytes);
  return value;
}

template <class V, class T>
SYMFUSE_INLINE V splat(T value) {
  return value - V{};  // Unlike adding zero, this keeps -0 and so compiles to a bare broadcast.
}

template <class V>
SYMFUSE_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
SYMFUSE_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

/// Calls `body(first, lanes)` over [0, count). All but the last call get a constant `lanes`.
template <int kLanes, class Body>
SYMFUSE_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, kLanes);
  if (first < count) body(first, count - first);
}

/// The low or the high half of a vector's lanes.
template <class Half, class V, int... kLane>
SYMFUSE_INLINE Half half_of(V value, int which) {
  constexpr int kLanes = sizeof(Half) / sizeof(value[0]);
  if constexpr (sizeof...(kLane) < kLanes) {
    return half_of<Half, V, kLane..., sizeof...(kLane)>(value, which);
  } else {
    return which == 0 ? __builtin_shufflevector(value, value, kLane...)
                      : __builtin_shufflevector(value, value, (kLanes + kLane)...);
  }
}

/// Combines the two halves of a vector until four lanes are left: lane i then stands for lanes i, i + 4 and so on.
template <class T, class V, class Combine>
SYMFUSE_INLINE Vector<T, 4> fold_to_four(V value, Combine combine) {
  if constexpr (sizeof(V) == 4 * sizeof(T)) {
    return value;
  } else {
    using Half = Vector<T, sizeof(V) / sizeof(T) / 2>;
    return fold_to_four<T>(combine(half_of<Half>(value, 0), half_of<Half>(value, 1)), combine);
  }
}

/// Combines all lanes, always in the same order.
template <class T, class V, class Combine>
SYMFUSE_INLINE T fold_lanes(V value, Combine combine) {
  const Vector<T, 4> four = fold_to_four<T>(value, combine);
  const Vector<T, 4> two = combine(four, __builtin_shufflevector(four, four, 2, 3, 0, 1));
  return combine(two, __builtin_shufflevector(two, two, 1, 0, 3, 2))[0];
}

template <class V>
SYMFUSE_INLINE auto sum_of_lanes(V value) {
  return fold_lanes<decltype(+value[0])>(value, [](auto a, auto b) { return a + b; });
}

template <class V>
SYMFUSE_INLINE auto largest_of_lanes(V value) {
  return fold_lanes<decltype(+value[0])>(value, [](auto a, auto b) { return max(a, b); });
}

template <class V>
SYMFUSE_INLINE V lane_numbers() {
  V numbers{};
  SYMFUSE_UNROLL for (unsigned lane = 0; lane < sizeof(V) / sizeof(numbers[0]); ++lane) numbers[lane] = lane;
  return numbers;
}

using Table = Vector<std::uint8_t, 16>;

/// The types of one width, and plain C++ for operations that an instruction set may have a better way to do.
template <int kWidth>
struct Vectors {
  static constexpr int kLanes = kWidth;
  using F32 = Vector<float, kLanes>;
  using I32 = Vector<std::int32_t, kLanes>;
  using U32 = Vector<std::uint32_t, kLanes>;
  using U16 = Vector<std::uint16_t, kLanes>;
  using I8 = Vector<std::int8_t, kLanes>;
  using Bytes = Vector<std::uint8_t, 4 * kLanes>;  ///< As wide as the 32-bit types.

  SYMFUSE_INLINE static U32 extend(U16 value) { return __builtin_convertvector(value, U32); }
  SYMFUSE_INLINE static I32 from_int8(I8 value) { return __builtin_convertvector(value, I32); }
  SYMFUSE_INLINE static U16 truncate(U32 value) { return __builtin_convertvector(value, U16); }
  SYMFUSE_INLINE static I8 to_int8(I32 value) { return __builtin_convertvector(value, I8); }
  SYMFUSE_INLINE static F32 from_fp16(U16 half) { return widen_fp16<F32>(extend(half)); }
  SYMFUSE_INLINE static U16 to_fp16(F32 value) { return truncate(narrow_to_fp16<U32>(value)); }

  /// To the left, by 0 to 31.
  SYMFUSE_INLINE static U32 rotate(U32 value, unsigned bits) { return value << bits | value >> (-bits & 31); }

  /// Loads each lane from `place(lane)`.
  template <class Place>
  SYMFUSE_INLINE static U32 assemble(Place place) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
      return U32{*place(kLane)...};
    }
    (std::make_integer_sequence<int, kLanes>());
  }

  /// The low nibble of each byte of `indices` picks a byte of `table`. From 128 on, the result is zero.
  [[gnu::noinline, gnu::const]] static U32 look_up(Table table, U32 indices) {
    auto bytes = bits_as<Bytes>(indices);
    for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = bytes[i] < 128 ? table[bytes[i] & 15] : 0;
    return bits_as<U32>(bytes);
  }
};

/// sum += a * b, for a sum that stays in a register throughout a loop. An instruction set may have a way to keep it
/// there.
template <class Isa, class F32>
SYMFUSE_INLINE void accumulate_floats(F32& sum, F32 a, F32 b) {
  if constexpr (requires { Isa::accumulate(sum, a, b); }) {
    Isa::accumulate(sum, a, b);
  } else {
    sum = Isa::multiply_add(a, b, sum);
  }
}

// The float formats: `read` and `write` move `lanes` elements between memory and a vector of fp32.

template <class Isa>
struct Fp32 {
  using F32 = typename Isa::F32;
  static constexpr int64_t kBytes = 4;

  SYMFUSE_INLINE static F32 read(const void* from, int64_t lanes = Isa::kLanes) {
    return load_first<F32>(from, lanes * kBytes);
  }
  SYMFUSE_INLINE static void write(void* to, F32 value, int64_t lanes) { std::memcpy(to, &value, lanes * kBytes); }
};

template <class Isa>
struct Fp16 {
  using F32 = typename Isa::F32;
  static constexpr int64_t kBytes = 2;

  SYMFUSE_INLINE static F32 read(const void* from, int64_t lanes = Isa::kLanes) {
    return Isa::from_fp16(load_first<typename Isa::U16>(from, lanes * kBytes));
  }
  SYMFUSE_INLINE static void write(void* to, F32 value, int64_t lanes) {
    const auto half = Isa::to_fp16(value);
    std::memcpy(to, &half, lanes * kBytes);
  }
};

template <class Isa>
struct Bf16 {
  using F32 = typename Isa::F32;
  static constexpr int64_t kBytes = 2;

  SYMFUSE_INLINE static F32 read(const void* from, int64_t lanes = Isa::kLanes) {
    return bits_as<F32>(Isa::extend(load_first<typename Isa::U16>(from, lanes * kBytes)) << 16);
  }
  SYMFUSE_INLINE static void write(void* to, F32 value, int64_t lanes) {
    const auto half = Isa::truncate(round_significand<8, typename Isa::U32>(value) >> 16);
    std::memcpy(to, &half, lanes * kBytes);
  }
};

}  // namespace
}  // namespace symfuse::detail
