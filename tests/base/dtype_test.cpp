#include <cmath>
#include <limits>

#include <gtest/gtest.h>

#include <symfuse/dtype.h>

namespace symfuse::test {
namespace {

template <class Half>
Half from_bits(unsigned bits) {
  Half half;
  half.bits = static_cast<std::uint16_t>(bits);
  return half;
}

/// What the bits of a non-negative number mean, by the definition. The first exponent past the range counts too.
double meaning(unsigned bits, int digits, int bias) {
  const int exponent = static_cast<int>(bits >> digits);
  const double fraction = std::ldexp(bits & ((1U << digits) - 1), -digits);
  return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
}

template <class Half>
void check_every_value(int digits, int bias) {
  const unsigned infinity = (2U * bias + 1) << digits;
  for (unsigned bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(meaning(bits, digits, bias));
    ASSERT_EQ(static_cast<float>(from_bits<Half>(bits)), value);
    ASSERT_EQ(static_cast<float>(from_bits<Half>(bits | 0x8000)), -value);
    ASSERT_EQ(Half(value).bits, bits);
    ASSERT_EQ(Half(-value).bits, bits | 0x8000);
    const auto tie = static_cast<float>((meaning(bits, digits, bias) + meaning(bits + 1, digits, bias)) / 2);
    ASSERT_EQ(Half(tie).bits, bits + bits % 2);
    ASSERT_EQ(Half(std::nextafter(tie, 0.F)).bits, bits);
    ASSERT_EQ(Half(std::nextafter(tie, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(Half(INFINITY).bits, infinity);
  EXPECT_EQ(Half(std::numeric_limits<float>::max()).bits, infinity);
  EXPECT_EQ(static_cast<float>(from_bits<Half>(infinity)), INFINITY);
  EXPECT_TRUE(std::isnan(static_cast<float>(from_bits<Half>(infinity + 1))));
  for (const std::uint32_t nan : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(static_cast<float>(Half(__builtin_bit_cast(float, nan)))));
  }
}

TEST(DType, Fp16RoundsToNearestEvenEverywhere) { check_every_value<Float16>(10, 15); }
TEST(DType, Bf16RoundsToNearestEvenEverywhere) { check_every_value<BFloat16>(7, 127); }

}  // namespace
}  // namespace symfuse::test
