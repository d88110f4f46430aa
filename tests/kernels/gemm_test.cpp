#include <cmath>
#include <numeric>

#include "kernels/each_isa.h"
#include "kernels/product.h"

namespace symfuse::detail {
namespace {

using test::Values;

SYMFUSE_ON_EACH_ISA(Gemm);

/// a [rows, depth] times b [1, columns, depth], as the 32 bits of each sum.
std::vector<std::int32_t> multiply(const KernelTable& table, const Values& a, const ConstTensorView& b,
                                   int threads = 1) {
  const Values scales(DType::kFloat32, {1, b.size(1)});
  const Weight weight{b, b.dtype() == DType::kInt8 ? scales.view() : ConstTensorView()};
  return test::raw_product(table, a, weight, threads);
}

void expect_right(const KernelTable& table, const Values& a, const Values& b, int threads = 1) {
  const int64_t depth = a.size(1);
  const int64_t columns = b.size(1);
  SCOPED_TRACE(testing::Message() << name_of(a.type()) << ' ' << a.size(0) << " x " << depth << " x " << columns);
  const std::vector<std::int32_t> result = multiply(table, a, b.view(), threads);
  EXPECT_EQ(multiply(table, a, b.transposed().view().transposed()), result);
  for (int64_t i = 0; i < std::ssize(result); ++i) {
    double sum = 0;
    double magnitude = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const double product = double{a[i / columns * depth + k]} * b[i % columns * depth + k];
      sum += product;
      magnitude += std::abs(product);
    }
    if (a.type() == DType::kInt8) {
      ASSERT_EQ(result[i], sum) << "at " << i;
    } else {  // Each of `depth` products and additions rounds a number no larger than `magnitude`.
      ASSERT_NEAR(__builtin_bit_cast(float, result[i]), sum, magnitude * static_cast<double>(depth + 1) * 0x1p-24)
          << "at " << i;
    }
  }
}

constexpr DType kTypes[] = {DType::kInt8, DType::kFloat32, DType::kFloat16, DType::kBFloat16};

TEST_P(Gemm, EveryTileAndEdgeIsRight) {
  std::mt19937_64 random(1);
  for (const DType type : kTypes) {
    for (int64_t rows = 1; rows <= 14; ++rows) {
      const auto depth = static_cast<int64_t>(1 + random() % (rows % 2 == 0 ? 9 : 300));
      const auto columns = static_cast<int64_t>(rows <= 2 ? 209 : 1 + random() % 100);
      expect_right(*GetParam(), Values::random(type, {rows, depth}, random),
                   Values::random(type, {1, columns, depth}, random));
    }
  }
}

TEST_P(Gemm, SeveralBlocksPassesAndThreadsAreRight) {
  std::mt19937_64 random(2);
  for (const DType type : kTypes) {
    expect_right(*GetParam(), Values::random(type, {kBlockRows, 1501}, random),
                 Values::random(type, {1, 3, 1501}, random));
    expect_right(*GetParam(), Values::random(type, {kBlockRows + 1, 2}, random),
                 Values::random(type, {1, 1100, 2}, random), 3);
    expect_right(*GetParam(), Values::random(type, {3, 90001}, random), Values::random(type, {1, 2, 90001}, random));
  }
}

TEST_P(Gemm, ARowsBitsDoNotDependOnItsNeighbours) {
  std::mt19937_64 random(3);
  for (const DType type : kTypes) {
    const Values a = Values::random(type, {170, 1601}, random);
    const Values b = Values::random(type, {1, 70, 1601}, random);  // More than one pass of 170 rows.
    const std::vector<std::int32_t> all = multiply(*GetParam(), a, b.view());
    for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 16, 17, 32, 33}) {
      std::vector<int64_t> first(rows);
      std::iota(first.begin(), first.end(), 0);
      EXPECT_EQ(multiply(*GetParam(), a.take(first), b.view()), std::vector(all.begin(), all.begin() + rows * 70));
    }
  }
}

TEST_P(Gemm, Int8NeverSaturatesAtAnyPairOfActivations) {
  Values a(DType::kInt8, {256, 512});
  for (int64_t i = 0; i < a.count(); ++i) a.set(i, static_cast<float>((i % 2 == 0 ? i / 512 : i % 512 / 2) - 128));
  Values b(DType::kInt8, {1, 4, 512});
  for (int64_t i = 0; i < b.count(); ++i) b.set(i, ((i / 512 >> i % 2) & 1) != 0 ? 127 : -128);
  expect_right(*GetParam(), a, b);
}

TEST_P(Gemm, Int8IsExactAtTheLongestDepth) {
  for (const float activation : {-128.F, 127.F}) {
    Values a(DType::kInt8, {1, kMaxInt8Depth});
    Values b(DType::kInt8, {1, 1, kMaxInt8Depth});
    a.fill(activation);
    b.fill(-128);
    expect_right(*GetParam(), a, b);
  }
}

}  // namespace
}  // namespace symfuse::detail
