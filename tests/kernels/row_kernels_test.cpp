#include <algorithm>
#include <cmath>
#include <numeric>

#include <gmock/gmock.h>

#include "kernels/each_isa.h"
#include "support/activations.h"
#include "support/values.h"

namespace symfuse::detail {
namespace {

using test::Values;

SYMFUSE_ON_EACH_ISA(RowKernels);

constexpr DType kTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

bool same(float a, float b) { return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b); }

TEST_P(RowKernels, ConversionsMatchTheScalarOnes) {
  std::mt19937_64 random(1);
  std::vector<float> floats(100003);
  for (float& value : floats) {  // Any bits, and often a tie.
    value = __builtin_bit_cast(float, static_cast<std::uint32_t>(random() & (~std::uint64_t{0} << random() % 16)));
  }
  for (const DType type : kTypes) {
    Values narrowed(type, {std::ssize(floats)});
    std::vector<float> widened(floats.size());
    kernels_for(*GetParam(), type).narrow(narrowed.at(0), floats.data(), narrowed.count());
    kernels_for(*GetParam(), type).widen(widened.data(), narrowed.at(0), narrowed.count());
    for (int64_t i = 0; i < narrowed.count(); ++i) {
      ASSERT_PRED2(same, narrowed[i], Values::round_to(type, floats[i]));
      ASSERT_PRED2(same, widened[i], narrowed[i]);
    }
  }
}

TEST_P(RowKernels, QuantizeDividesAndRoundsToEven) {
  std::mt19937_64 random(2);
  for (const DType type : kTypes) {
    for (int64_t count = 1; count < 70; ++count) {
      Values row = Values::random(type, {count}, random);
      if (count % 2 == 0) {  // A scale of 1, and ties.
        for (int64_t i = 0; i < count; ++i) row.set(i, i == count - 1 ? -127 : static_cast<float>(i) - 20.5F);
      }
      float largest = 0;
      for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(row[i]));
      std::vector<std::int8_t> out(count);
      ASSERT_EQ(kernels_for(*GetParam(), type).quantize(out.data(), row.at(0), count), largest / 127);
      for (int64_t i = 0; i < count; ++i) ASSERT_EQ(out[i], std::nearbyint(row[i] / (largest / 127)));
    }
  }
}

TEST_P(RowKernels, QuantizeHandlesZerosSubnormalsAndNaN) {
  Values row(DType::kFloat32, {21});
  std::vector<std::int8_t> out(21, 9);
  const auto quantize = [&] { return kernels_for(*GetParam(), DType::kFloat32).quantize(out.data(), row.at(0), 21); };
  EXPECT_EQ(quantize(), 1);
  EXPECT_THAT(out, testing::Each(0));
  row.fill(180 * 0x1p-149F);  // The scale rounds down by a third.
  EXPECT_EQ(quantize(), 0x1p-149F);
  EXPECT_THAT(out, testing::Each(127));
  row.set(2, NAN);
  EXPECT_TRUE(std::isnan(quantize()));
}

TEST_P(RowKernels, DequantizeRoundsTo11BitsWithoutOverflow) {
  const int64_t count = GetParam()->panel_columns;
  const std::vector<float> scales(count, -1024);
  for (const auto& [sum, rounded] : {std::pair{2049, 2048}, {2051, 2052}, {4101, 4100}, {-4103, -4104}}) {
    std::vector<std::int32_t> plain(count, sum);
    std::vector<std::int32_t> eleven(count, sum);
    GetParam()->dequantize(reinterpret_cast<std::byte*>(plain.data()), scales.data(), 3, count);
    GetParam()->dequantize_round11(reinterpret_cast<std::byte*>(eleven.data()), scales.data(), 3, count);
    EXPECT_THAT(plain, testing::Each(__builtin_bit_cast(std::int32_t, -3072.F * static_cast<float>(sum))));
    EXPECT_THAT(eleven, testing::Each(__builtin_bit_cast(std::int32_t, -3072.F * static_cast<float>(rounded))));
  }
}

/// `values` is a row of gates and a row of ups.
Values activate(const KernelTable& table, Activation kind, const Values& values, GateOptions options) {
  Values row = values.take({1});
  table.activations.by_kind[static_cast<int>(kind)](reinterpret_cast<const float*>(values.at(0)),
                                                    reinterpret_cast<float*>(row.at(0)), options, row.count());
  return row;
}

TEST_P(RowKernels, SwigluIsCorrectlyRounded) {
  std::mt19937_64 random(3);
  for (const float deviation : {1e-20F, 0.3F, 3.F, 40.F, 1e4F}) {
    const Values values = Values::random(DType::kFloat32, {2, 2048}, random, deviation);
    const Values row = activate(*GetParam(), Activation::kSilu, values, {INFINITY, 1});
    for (int64_t i = 0; i < row.count(); ++i) {
      const double gate = values[i];
      const double up = values[2048 + i];
      ASSERT_EQ(row[i], static_cast<float>(gate / (1 + std::exp(-gate)) * up)) << gate << ' ' << up;
    }
  }
}

TEST_P(RowKernels, EveryActivationIsRightToTheLastPlaceAndKeepsNaN) {
  std::mt19937_64 random(5);
  for (const Activation kind : test::kActivations) {
    for (const float deviation : {1e-10F, 1.F, 6.F, 1e4F}) {
      const GateOptions options{deviation == 6 ? 7 : INFINITY, 1.702F};
      Values values = Values::random(DType::kFloat32, {2, 512}, random, deviation);
      values.set(kind == Activation::kReluSquared ? 512 : 0, NAN);
      values.set(513, NAN);
      const Values row = activate(*GetParam(), kind, values, options);
      ASSERT_TRUE(std::isnan(row[0]) && std::isnan(row[1]));
      for (int64_t i = 2; i < row.count(); ++i) {
        const double want = test::activation(kind, values[i], values[512 + i], options.limit, options.alpha);
        ASSERT_NEAR(row[i], want, std::abs(want) * 0x1p-23 + 1e-40) << static_cast<int>(kind) << ' ' << values[i];
      }
    }
  }
}

TEST_P(RowKernels, WeightedSumAddsInOrderWithoutFusing) {
  std::mt19937_64 random(4);
  const std::vector<float> weights = {1e4F, -0.37F, -1e4F, 1.1F};
  for (const DType type : kTypes) {
    const Values terms = Values::random(type, {4, 37}, random);
    const std::vector<const std::byte*> rows = {terms.at(0), terms.at(37), terms.at(0), terms.at(74)};
    Values out(type, {37});
    kernels_for(*GetParam(), type).weighted_sum(out.at(0), rows.data(), weights.data(), 4, 37);
    for (int64_t i = 0; i < 37; ++i) {
      const float sum =
          weights[0] * terms[i] + weights[1] * terms[37 + i] + weights[2] * terms[i] + weights[3] * terms[74 + i];
      ASSERT_EQ(out[i], Values::round_to(type, sum));
    }
  }
}

#ifdef SYMFUSE_EXPECTED_ISA
TEST(Emulation, RunsTheInstructionSetThatItIsFor) { EXPECT_STREQ(select_kernels("auto").isa, SYMFUSE_EXPECTED_ISA); }
#endif

}  // namespace
}  // namespace symfuse::detail
