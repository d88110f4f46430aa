#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <thread>

#include "ops/topk_support.h"

namespace symfuse::test::selection {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

using Random = std::mt19937;

float normal(Random& random) { return std::normal_distribution<float>()(random); }
float one_of(Random& random, std::initializer_list<float> values) { return values.begin()[random() % values.size()]; }
float steps_above_one(std::uint32_t steps) { return std::bit_cast<float>(0x3f800000 + steps); }

struct Input {
  const char* name;
  float (*value)(Random& random, int64_t col);
  /// If set, the bits that stay of a random pattern, for values that a conversion would not keep.
  std::uint32_t (*mask)(DType type) = nullptr;
};

std::ostream& operator<<(std::ostream& out, const Input& input) { return out << input.name; }

const std::vector<Input> kInputs = {
    {"Normal", [](Random& random, int64_t) { return normal(random); }},
    {"AllNan",
     [](Random& random, int64_t) {
       return one_of(random, {kNan, -kNan});
     }},
    {"AllMinusInfinity", [](Random&, int64_t) { return -kInfinity; }},
    {"AllEqual", [](Random&, int64_t) { return 1.5F; }},
    {"SignedZeros",
     [](Random& random, int64_t) {
       return one_of(random, {0.F, -0.F});
     }},
    {"Sorted", [](Random&, int64_t col) { return static_cast<float>(col - 100) / 3; }},
    {"Reversed", [](Random&, int64_t col) { return static_cast<float>(100 - col) / 3; }},
    {"HeavyTies",
     [](Random& random, int64_t) {
       return one_of(random, {-2, -1, 0, 1, 2});
     }},
    {"Specials",
     [](Random& random, int64_t) {
       return one_of(random, {kNan, -kNan, kInfinity, -kInfinity, 0.F, -0.F, normal(random)});
     }},
    {"MostlyMasked", [](Random& random, int64_t) { return random() % 50 == 0 ? normal(random) : -kInfinity; }},
    // The best values are all 64 columns apart, which defeats a bound from strided groups.
    {"Periodic", [](Random& random, int64_t col) { return normal(random) + (col % 64 == 5 ? 100.F : 0.F); }},
    // Values that differ in their last bits only, in a row of wide range: in one cluster, and in many.
    {"OneCluster",
     [](Random& random, int64_t col) {
       return col % 97 == 3 ? one_of(random, {-1e30F, 1e30F}) : steps_above_one(random() % 200);
     }},
    {"ManyClusters",
     [](Random& random, int64_t) {
       return std::ldexp(steps_above_one(random() % 8), static_cast<int>(random() % 200) - 100);
     }},
    {"Subnormals", nullptr, [](DType type) { return type == DType::kFloat32 ? 0x8000003fU : 0x803fU; }},
    {"AnyBits", nullptr, [](DType) { return ~0U; }},
};

void fill(Matrix& scores, const Input& input, int64_t seed) {
  Random random(seed);
  for (int64_t row = 0; row < scores.view().size(0); ++row) {
    for (int64_t col = 0; col < scores.view().size(1); ++col) {
      if (input.mask != nullptr) {
        scores.set_bits(row, col, random() & input.mask(scores.view().dtype()));
      } else {
        scores.set_value(row, col, input.value(random, col));
      }
    }
  }
}

/// All columns of a row, in the documented order.
std::vector<int64_t> ranking(const Matrix& scores, int64_t row, bool largest) {
  std::vector<float> values(scores.view().size(1));
  for (int64_t col = 0; col < std::ssize(values); ++col) values[col] = scores.value(row, col);
  const auto below = [](float a, float b) { return !std::isnan(a) && (std::isnan(b) || a < b); };
  std::vector<int64_t> columns(values.size());
  std::iota(columns.begin(), columns.end(), 0);
  std::stable_sort(columns.begin(), columns.end(), [&](int64_t a, int64_t b) {
    return largest ? below(values[b], values[a]) : below(values[a], values[b]);
  });
  return columns;
}

struct Outputs {
  DType index_type = DType::kInt32;
  int64_t gap = 0;  ///< Between rows.
  bool labelled = false;
};

class Topk : public testing::Test {
 protected:
  /// Compares every byte of the outputs, for each of `ks` on every team. Returns the first difference, or nothing.
  std::string difference(const Matrix& scores, const std::vector<int64_t>& ks, bool largest,
                         Outputs outputs = {}) const {
    const int64_t rows = scores.view().size(0);
    const int64_t cols = scores.view().size(1);
    std::vector<std::vector<int64_t>> rankings;
    rankings.reserve(rows);
    for (int64_t row = 0; row < rows; ++row) rankings.push_back(ranking(scores, row, largest));
    Matrix labels(outputs.index_type, 1, cols, 0, 1 + outputs.gap);
    for (int64_t col = 0; col < cols; ++col) labels.set_bits(0, col, outputs.labelled ? col * 0x9e3779b97f4a7c15 : col);

    for (const int64_t k : ks) {
      const auto blank = [&](DType type) { return Matrix(type, rows, k, k + outputs.gap, 1); };
      Matrix expected_values = blank(scores.view().dtype());
      Matrix expected_indices = blank(outputs.index_type);
      for (int64_t i = 0; i < rows * k; ++i) {
        expected_values.set_bits(i / k, i % k, scores.bits(i / k, rankings[i / k][i % k]));
        expected_indices.set_bits(i / k, i % k, labels.bits(0, rankings[i / k][i % k]));
      }
      for (const std::optional<Team>& team : teams_) {
        const Matrix values = blank(scores.view().dtype());
        const Matrix indices = blank(outputs.index_type);
        topk(values.view(), indices.view(), scores.view(), k,
             {.largest = largest, .labels = outputs.labelled ? labels.first_row() : ConstTensorView{}, .team = team});
        const std::string where = " differ for k = " + std::to_string(k) + " with " + describe(team);
        if (!indices.same_bytes(expected_indices)) return "indices" + where;
        if (!values.same_bytes(expected_values)) return "values" + where;
      }
    }
    return "";
  }

  const std::vector<std::optional<Team>> teams_ = every_team();
};

class AwkwardInput : public Topk, public testing::WithParamInterface<Input> {};

TEST_P(AwkwardInput, MatchesAStableSort) {
  for (const DType type : kFloatTypes) {
    for (const int64_t cols : {1, 7, 33, 144, 256, 1024, 2049}) {
      Matrix scores(type, 2, cols);
      fill(scores, GetParam(), cols);
      for (const bool largest : {true, false}) {
        EXPECT_EQ(difference(scores, {1, std::min<int64_t>(8, cols), cols / 20, cols - cols / 40, cols}, largest), "")
            << name_of(type) << ", " << cols << " columns, largest " << largest;
      }
    }
  }
}

TEST_P(AwkwardInput, MatchesAStableSortAcrossSegments) {
  Matrix scores(DType::kFloat32, 1, 40001);
  fill(scores, GetParam(), 1);
  EXPECT_EQ(difference(scores, {1, 50, 3000}, true), "");
}

INSTANTIATE_TEST_SUITE_P(Topk, AwkwardInput, testing::ValuesIn(kInputs), testing::PrintToStringParamName());

TEST_F(Topk, OrdersNansZerosAndTiesAsDocumented) {
  const float scores[] = {-0.F, 2, kInfinity, 0.F, -kNan, 2, -kInfinity, kNan};
  std::vector<float> values(8);
  std::vector<int> indices(8);
  topk({values.data(), {1, 8}}, {indices.data(), {1, 8}}, {scores, {1, 8}}, 8);
  EXPECT_EQ(indices, (std::vector{4, 7, 2, 1, 5, 0, 3, 6}));
  EXPECT_TRUE(std::signbit(values[0]) && std::signbit(values[5]) && !std::signbit(values[6]));
  topk({values.data(), {1, 8}}, {indices.data(), {1, 8}}, {scores, {1, 8}}, 8, {.largest = false});
  EXPECT_EQ(indices, (std::vector{6, 0, 3, 1, 5, 2, 4, 7}));
}

TEST_F(Topk, AnyShapeLayoutAndTypeMatchesAStableSort) {
  check_property(600, [&] {
    const int64_t rows = draw(0, 5);
    const int64_t cols = draw(0, int64_t{1} << draw(2, 12));
    const int64_t k = draw(0, cols) >> draw(0, 4);
    const auto step = draw_from<int64_t>({1, 1, 1, 3, -1, 0});
    const int64_t pitch = (cols * std::abs(step) + draw(0, 9)) * draw_from<int64_t>({1, 1, -1, 0});
    const DType type = draw_from(kFloatTypes);
    Matrix scores = draw(0, 7) == 7 ? Matrix(type, rows, cols, 1, rows) : Matrix(type, rows, cols, pitch, step);
    const Input& input = draw_from(kInputs);
    fill(scores, input, draw(0, 1 << 30));
    const Outputs outputs{.index_type = draw_from<DType>({DType::kInt32, DType::kUInt32, DType::kInt64}),
                          .gap = draw(0, 2),
                          .labelled = draw(0, 1) == 1};
    const bool largest = draw(0, 1) == 1;
    RC_ASSERT(difference(scores, {k}, largest, outputs) == "");
  });
}

TEST_F(Topk, LongRowsMatchAStableSort) {
  check_property(12, [&] {
    const int64_t rows = draw(1, 4);
    const int64_t cols = draw(16000, 70000);
    const auto step = draw_from<int64_t>({1, -2});
    Matrix scores(draw_from(kFloatTypes), rows, cols, 2 * cols, step);
    const Input& input = draw_from(kInputs);
    fill(scores, input, draw(0, 1 << 30));
    const int64_t k = cols >> draw(0, 12);
    const Outputs outputs{
        .index_type = draw_from<DType>({DType::kUInt32, DType::kInt64}), .gap = 1, .labelled = draw(0, 1) == 1};
    const bool largest = draw(0, 1) == 1;
    RC_ASSERT(difference(scores, {k}, largest, outputs) == "");
  });
}

TEST_F(Topk, SortsTheLongestSegmentWhole) {
  Matrix scores(DType::kFloat32, 1, 32768);
  fill(scores, kInputs.back(), 1);
  EXPECT_EQ(difference(scores, {32768}, true), "");
}

TEST_F(Topk, SortsARowThatOutgrowsTheScratchMemory) {
  Matrix scores(DType::kFloat32, 1, 270000);
  fill(scores, kInputs.front(), 1);
  EXPECT_EQ(difference(scores, {270000}, true), "");
}

TEST_F(Topk, ThreadsShareManyRows) {
  Matrix scores(DType::kFloat32, 101, 1024, 1280, 1);
  fill(scores, kInputs.front(), 1);
  EXPECT_EQ(difference(scores, {8, 1000}, true, {.index_type = DType::kUInt32, .labelled = true}), "");
}

TEST_F(Topk, CallersCanShareATeam) {
  Matrix scores(DType::kFloat32, 2, 20000);
  fill(scores, kInputs.front(), 1);
  const auto call = [&] { EXPECT_EQ(difference(scores, {5, 100, 7}, true), ""); };
  const std::jthread other(call);
  call();
}

TEST(TopkOnATeam, NeedsNoOtherPe) {
  run_threads(2, [](Team& world) {
    const float scores[] = {1, 3, 2};
    float value = 0;
    int index = 0;
    if (world.pe() == 1) topk({&value, {1, 1}}, {&index, {1, 1}}, {scores, {1, 3}}, 1, {.team = world});
    EXPECT_EQ(index, world.pe());
    world.barrier();
  });
}

TEST(TopkErrors, NameTheOperatorAndTheValue) {
  float x[12] = {};
  float v[8];
  int i[8];
  const ConstTensorView scores(x, {2, 6});
  const TensorView values(v, {2, 3});
  const TensorView indices(i, {2, 3});
  const auto error = [](const TensorView& values, const TensorView& indices, const ConstTensorView& scores, int64_t k,
                        const ConstTensorView& labels = {}) {
    return refusal([&] { topk(values, indices, scores, k, {.labels = labels}); });
  };
  EXPECT_EQ(error(values, indices, scores, 7), "topk: k is 7, expected 0 to 6, the length of a row");
  EXPECT_EQ(error(values, indices, scores, -1), "topk: k is -1, expected 0 to 6, the length of a row");
  EXPECT_EQ(error(values, indices, scores, 2), "topk: values has shape [2, 3], expected [2, 2]");
  EXPECT_EQ(error(values, {i, {1, 3}}, scores, 3), "topk: indices has shape [1, 3], expected [2, 3]");
  EXPECT_EQ(error(values, indices, {x, {12}}, 3), "topk: scores has shape [12]: expected 2 axes");
  EXPECT_EQ(error(values, indices, {nullptr, DType::kFloat32, {2, 6}}, 3),
            "topk: scores has shape [2, 6]: its pointer is null");
  EXPECT_EQ(error(values, indices, {x, DType::kInt32, {2, 6}}, 3),
            "topk: scores is int32, expected fp32, fp16 or bf16");
  EXPECT_EQ(error({v, DType::kFloat16, {2, 3}}, indices, scores, 3), "topk: values is fp16, expected fp32");
  EXPECT_EQ(error(values, {i, DType::kInt16, {2, 3}}, scores, 3),
            "topk: indices is int16, expected int32, uint32 or int64");
  EXPECT_EQ(error({v, {2, 3}, {1, 2}}, indices, scores, 3),
            "topk: values has a stride of 2 along its rows, which must be contiguous");
  EXPECT_EQ(error(values, {i, {2, 3}, {2, 1}}, scores, 3), "topk: the strides of indices make its elements overlap");
  EXPECT_EQ(error({x, {2, 3}}, indices, scores, 3), "topk: values and scores share memory, and must not overlap");
  EXPECT_EQ(error({x + 6, {2, 3}}, indices, scores, 3), "topk: values and scores share memory, and must not overlap");
  EXPECT_EQ(error(values, {v + 5, DType::kInt32, {2, 3}}, scores, 3),
            "topk: values and indices share memory, and must not overlap");
  EXPECT_EQ(error(values, indices, scores, 3, {i + 5, {6}, {0}}),
            "topk: indices and labels share memory, and must not overlap");
  EXPECT_EQ(error(values, indices, scores, 3, {i, {5}}), "topk: labels has shape [5], expected [6]");
  EXPECT_EQ(error(values, indices, scores, 3, {x, {6}}), "topk: labels is fp32, expected int32");
  EXPECT_EQ(error(values, indices, {x, {2, 3'000'000'000}, {0, 0}}, 3),
            "topk: indices is int32, which cannot number 3000000000 columns; use int64");
}

TEST(TopkErrors, AClosedTeamIsRefused) {
  const Team team = init({.pes = 1, .threads = 1, .bind = false});
  team.close();
  const float score = 1;
  float value = 0;
  int index = 0;
  try {
    topk({&value, {1, 1}}, {&index, {1, 1}}, {&score, {1, 1}}, 1, {.team = team});
    ADD_FAILURE() << "accepted";
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::kClosed);
  }
}

}  // namespace
}  // namespace symfuse::test::selection
