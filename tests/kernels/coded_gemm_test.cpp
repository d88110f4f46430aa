#include <cmath>
#include <numeric>

#include "kernels/each_isa.h"
#include "kernels/product.h"
#include "support/weights.h"

namespace symfuse::detail {
namespace {

using test::RandomWeight;
using test::Scheme;
using test::Values;

SYMFUSE_ON_EACH_ISA(CodedGemm);

struct Activations {
  DType type;
  bool quantized;
};

constexpr Activations kEncodings[] = {{DType::kFloat32, false}, {DType::kBFloat16, false}, {DType::kFloat16, true}};

/// A row as the product sees it, in blocks that follow the inputs sorted by group.
std::vector<double> as_multiplied(const Values& a, int64_t row, const Weight& weight, bool quantized) {
  const int64_t depth = a.size(1);
  std::vector<double> values(depth);
  std::vector<int64_t> order(depth);
  for (int64_t k = 0; k < depth; ++k) values[order[k] = k] = a[row * depth + k];
  if (const auto* groups = static_cast<const std::int32_t*>(weight.group_index.data()))
    std::ranges::stable_sort(order, {}, [&](int64_t k) { return groups[k]; });
  for (int64_t first = 0; quantized && first < depth; first += 32) {
    const std::span block = std::span(order).subspan(first, std::min<int64_t>(32, depth - first));
    float scale = 0;
    for (const int64_t k : block) scale = std::max(scale, std::abs(a[row * depth + k]) / 127);
    for (const int64_t k : block)
      values[k] = scale == 0 ? 0 : double{std::nearbyint(a[row * depth + k] / scale)} * scale;
  }
  return values;
}

/// `values` are those of `weight`, which is one matrix in a stack.
void expect_right(const KernelTable& table, const Values& a, const Weight& weight, const Values& values,
                  bool quantized) {
  const int64_t depth = a.size(1);
  const int64_t columns = values.size(1);
  const std::vector<float> result = test::finished_product(table, a, weight, quantized);
  for (int64_t row = 0; row < a.size(0); ++row) {
    const std::vector<double> x = as_multiplied(a, row, weight, quantized);
    for (int64_t column = 0; column < columns; ++column) {
      double sum = 0;
      double inputs = 0;
      double largest = 0;
      for (int64_t k = 0; k < depth; ++k) {
        sum += x[k] * values[column * depth + k];
        inputs += std::abs(x[k]);
        largest = std::max<double>(largest, std::abs(values[column * depth + k]));
      }
      // A term is rounded at most 32 times in its block, twice for each group after it, and a few times by its scales.
      // With offsets, terms are as large as the group's largest weight could be.
      const double bound = inputs * largest * (40 + static_cast<double>(depth) / 8) * 0x1p-24;
      ASSERT_NEAR(result[row * columns + column], sum, bound) << "row " << row << ", column " << column;
    }
  }
}

TEST_P(CodedGemm, EveryFormatTileAndEdgeIsRight) {
  std::mt19937_64 random(1);
  for (const Scheme& scheme : test::all_schemes()) {
    const int64_t depth = scheme.inputs_from(static_cast<int64_t>(257 + random() % 100));
    const RandomWeight b(scheme, {1, static_cast<int64_t>(1 + random() % 70), depth}, random);
    for (const auto [type, quantized] : kEncodings) {
      for (const int64_t rows : {1, 2, 3, 4, 11}) {
        SCOPED_TRACE(testing::Message() << scheme << ", " << rows << " rows of " << name_of(type));
        expect_right(*GetParam(), Values::random(type, {rows, depth}, random), b.weight(), b.values(),
                     quantized && scheme.has_integer_codes());
      }
    }
  }
}

TEST_P(CodedGemm, ARowsBitsDependNeitherOnItsNeighboursNorOnThePasses) {
  std::mt19937_64 random(2);
  for (const Scheme& scheme : test::all_schemes()) {
    // With 90 rows, no encoding takes this depth in one pass, and with 7 or fewer each does.
    const int64_t depth = scheme.inputs_from(1801);
    const RandomWeight b(scheme, {1, 3, depth}, random);
    for (const auto [type, quantized] : kEncodings) {
      const Values a = Values::random(type, {90, depth}, random);
      const std::vector<float> all = test::finished_product(*GetParam(), a, b.weight(), quantized);
      for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7}) {
        std::vector<int64_t> last(rows);
        std::iota(last.begin(), last.end(), 90 - rows);
        ASSERT_EQ(test::finished_product(*GetParam(), a.take(last), b.weight(), quantized),
                  std::vector(all.end() - 3 * rows, all.end()))
            << scheme << ", " << rows << " rows of " << name_of(type);
      }
    }
  }
}

/// Where sums are kept in 16 bits, they come closest to overflowing here.
TEST_P(CodedGemm, TheLargestCodesAndActivationsAreExact) {
  for (const FormatInfo& info : weight_formats()) {
    if (info.block_inputs <= 1) continue;
    for (const int fill : {0x00, 0x77, 0xff}) {
      // Wherever the format keeps its scales, some four bytes in a row make them finite and not zero.
      for (const int64_t place : {int64_t{0}, int64_t{80}, info.block_bytes - 4}) {
        std::vector<std::uint8_t> block(info.block_bytes, fill);
        std::fill_n(block.begin() + std::min(place, info.block_bytes - 4), 4, 0x3c);
        const Weight weight{.data = {block.data(), {1, 1, info.block_bytes}}, .format = std::string(info.name)};
        Values values(DType::kFloat32, {1, 1, info.block_inputs});
        dequantize(values.view(), weight);
        if (!std::isfinite(values[0] + values[info.block_inputs - 1])) continue;
        for (const int64_t rows : {1, 2, 5}) {
          Values a(DType::kFloat32, {rows, info.block_inputs});
          for (int64_t i = 0; i < a.count(); ++i) a.set(i, i < info.block_inputs ? 127 : -127);
          SCOPED_TRACE(testing::Message() << info.name << " full of " << fill);
          expect_right(*GetParam(), a, weight, values, true);
        }
      }
    }
  }
}

TEST_P(CodedGemm, EveryFiniteByteOfScaleAndE4m3CodeKeepsItsValue) {
  std::vector<std::uint8_t> bytes(256);
  const ConstTensorView each(bytes.data(), {1, 256, 1});
  const std::uint8_t one_in_e2m1 = 2;
  const ConstTensorView ones(&one_in_e2m1, {1, 256, 1}, {0, 0, 0});
  const float one = 1;
  for (const Weight& weight : {Weight{.data = ones, .scales = each, .format = "mxfp4", .inputs = 1},
                               Weight{.data = ones, .scales = each, .format = "nvfp4", .inputs = 1},
                               Weight{.data = each, .scales = {&one, {1}}, .format = "fp8"}}) {
    Values values(DType::kFloat32, {1, 256, 1});
    std::iota(bytes.begin(), bytes.end(), 0);
    dequantize(values.view(), weight);
    for (int64_t i = 0; i < 256; ++i) bytes[i] = std::isnan(values[i]) ? 0 : i;
    dequantize(values.view(), weight);
    Values a(DType::kFloat32, {1, 1});
    a.fill(1);
    const std::vector<float> result = test::finished_product(*GetParam(), a, weight, false);
    for (int64_t i = 0; i < 256; ++i) ASSERT_EQ(result[i], values[i]) << weight.format << ' ' << i;
  }
}

}  // namespace
}  // namespace symfuse::detail
