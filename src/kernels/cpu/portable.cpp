// 128-bit vectors in plain C++, which every x86-64 and aarch64 CPU runs.

#include "kernels/cpu/portable.h"

#include "kernels/cpu/make_table.h"

namespace symfuse::detail {
namespace {

struct PortableInt8 : Int8Product<Portable, 4, 0> {
  using I16 = Vector<std::int16_t, 8>;
  using U16 = Vector<std::uint16_t, 8>;

  SYMFUSE_INLINE static I16 even_bytes(Sum bytes) { return bits_as<I16>(bits_as<U16>(bytes) << 8) >> 8; }
  SYMFUSE_INLINE static I16 odd_bytes(Sum bytes) { return bits_as<I16>(bytes) >> 8; }

  SYMFUSE_INLINE static void accumulate(Sum& sum, Sum a, Sum b) {
    // Two products add up to between -32512 and 32768, which fits 16 bits once it is shifted up by 32512.
    constexpr std::uint16_t kShift = 32512;
    const U16 pairs = bits_as<U16>(even_bytes(a) * even_bytes(b)) + bits_as<U16>(odd_bytes(a) * odd_bytes(b)) + kShift;
    sum += (bits_as<Sum>(pairs) & 0xffffU) + (bits_as<Sum>(pairs) >> 16) - 2U * kShift;
  }
};

}  // namespace

constinit const KernelTable kPortableKernels =
    kernel_table<Portable, PortableInt8, SignedDot<Portable, PortableInt8>>("portable", kPortableAttention);

}  // namespace symfuse::detail
