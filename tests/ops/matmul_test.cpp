#include <atomic>
#include <cmath>

#include "support/jobs.h"
#include "support/properties.h"
#include "support/values.h"

namespace symfuse::test {
namespace {

SYMFUSE_ON_EACH_TRANSPORT(Matmul);

enum class Kind { kReduceScatter, kAllReduce, kAllGather };

/// A matrix of small whole numbers, whose products and sums are exact in fp32, in one of four layouts.
struct Matrix {
  Matrix(DType type, int64_t rows, int64_t columns, int64_t layout) : storage(type, {2 * (rows + 1) * (columns + 3)}) {
    const Dims layouts[] = {{columns, 1}, {columns + 3, 1}, {1, rows + 1}, {2 * columns, 2}};
    shape = {rows, columns};
    strides = layouts[layout];
  }

  void randomize(std::mt19937_64& random) {
    const int limit = storage.type() == DType::kInt8 ? 128 : 8;
    for (int64_t i = 0; i < storage.count(); ++i)
      storage.set(i, static_cast<float>(static_cast<int>(random() % (2UL * limit)) - limit));
  }

  float operator()(int64_t row, int64_t column) const { return storage[row * strides[0] + column * strides[1]]; }
  TensorView view() { return {storage.at(0), storage.type(), shape, strides}; }

  Values storage;
  Dims shape;
  Dims strides;
};

struct Operands {
  Matrix a;
  Matrix b;
  Values a_scales;
  Values b_scales;
};

float product_at(const Operands& left, const Operands& right, int64_t row, int64_t column) {
  double sum = 0;
  for (int64_t k = 0; k < left.a.shape[1]; ++k) sum += left.a(row, k) * right.b(k, column);
  if (left.a.storage.type() != DType::kInt8) return static_cast<float>(sum);
  return static_cast<float>(sum) * right.b_scales[column] * left.a_scales[row];
}

struct Problem {
  explicit Problem(int pes) : pes(pes) {
    const int64_t m = draw(0, draw_from<int64_t>({1, 3, 20, pes > 3 ? 20 : 700}));
    const int64_t k = draw(0, m > 20 ? 20 : 200);
    const int64_t n = draw(0, draw_from<int64_t>({1, 70, m > 20 ? 70 : 1200}));
    std::mt19937_64 random(draw(0, 999));
    for (int pe = 0; pe < pes; ++pe) {
      // The sizes that may differ between PEs do.
      const bool gathers = kind == Kind::kAllGather;
      const Dims own{gathers ? draw(0, m) : m, gathers ? k : draw(k / 2, k), gathers ? draw(n / 2, n) : n};
      Operands& mine = operands.emplace_back(Operands{{type, own[0], own[1], draw(0, 3)},
                                                      {type, own[1], own[2], draw(0, 3)},
                                                      Values::random(DType::kFloat32, {own[0]}, random, 0.01F),
                                                      Values::random(DType::kFloat32, {own[2]}, random, 0.01F)});
      mine.a.randomize(random);
      mine.b.randomize(random);
    }
  }

  /// Runs this PE's call, and returns whether every element of its outputs is right to the bit.
  bool check(const Team& world) {
    Operands& mine = operands[world.pe()];
    std::vector<std::pair<int, int64_t>> rows;  // Whose A, and which row of it, for each row of out.
    for (int pe = 0; pe < (kind == Kind::kAllGather ? pes : 1); ++pe) {
      const int64_t m = operands[pe].a.shape[0];
      const int64_t share = (m + pes - 1) / pes;
      for (int64_t row = 0; row < m; ++row) {
        if (kind != Kind::kReduceScatter || row / share == world.pe()) rows.emplace_back(pe, row);
      }
    }
    Matrix out(out_type, std::ssize(rows), mine.b.shape[1], out_layout);
    Matrix gathered(type, std::ssize(rows), mine.a.shape[1], 3 - out_layout);
    out.storage.fill(NAN);
    const auto scales = [&](Values& values) { return type == DType::kInt8 ? values.view() : TensorView(); };
    const auto call = [&](const auto& b, const ConstTensorView& b_scales) {
      const MatmulOptions options{scales(mine.a_scales), b_scales};
      if (kind == Kind::kReduceScatter) matmul_reduce_scatter(world, out.view(), mine.a.view(), b, options);
      if (kind == Kind::kAllReduce) matmul_all_reduce(world, out.view(), mine.a.view(), b, options);
      if (kind == Kind::kAllGather)
        all_gather_matmul(world, out.view(), mine.a.view(), b, {options.a_scales, b_scales, gathered.view()});
    };
    packed ? call(type == DType::kInt8
                      ? PackedMatrix::from_weight(world, {mine.b.view().transposed(), mine.b_scales.view()})
                      : PackedMatrix(world, mine.b.view()),
                  {})
           : call(mine.b.view(), scales(mine.b_scales));

    bool right = true;
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      const auto [source, row] = rows[i];
      for (int64_t j = 0; j < out.shape[1]; ++j) {
        float sum = product_at(operands[source], kind == Kind::kAllGather ? mine : operands[0], row, j);
        for (int pe = 1; kind != Kind::kAllGather && pe < pes; ++pe)
          sum += product_at(operands[pe], operands[pe], row, j);
        right = right && out(i, j) == Values::round_to(out_type, sum);
      }
      for (int64_t j = 0; kind == Kind::kAllGather && j < gathered.shape[1]; ++j)
        right = right && gathered(i, j) == operands[source].a(row, j);
    }
    int64_t written = 0;
    for (int64_t i = 0; i < out.storage.count(); ++i) written += std::isnan(out.storage[i]) ? 0 : 1;
    return right && written == out.shape[0] * out.shape[1];
  }

  int pes;
  Kind kind = static_cast<Kind>(draw(0, 2));
  DType type = draw_from<DType>({DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt8});
  DType out_type = draw_from<DType>({DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  int64_t out_layout = draw(0, 3);
  bool packed = draw(0, 1) == 1;
  std::vector<Operands> operands;
};

TEST_P(Matmul, AnyShapeStrideTypeAndPeCountIsExactOnWholeNumbers) {
  check_property(120, [] {
    const int pes = draw_from<int>({1, 2, 3, 8});
    Problem problems[] = {Problem(pes), Problem(pes)};  // The second finds the first's leftovers in every buffer.
    std::atomic<int> wrong = 0;
    const auto body = [&](Team& world) {
      for (Problem& problem : problems) wrong += problem.check(world) ? 0 : 1;
    };
    run(pes, body, {.threads = draw<int>(1, 2), .workspace_bytes = draw_from<int64_t>({25000, 200000, 1 << 26})});
    RC_ASSERT(wrong.load() == 0);
  });
}

TEST_P(Matmul, ProductsAddInPeOrderWithFewerRowsThanPes) {
  run(3, [](Team& world) {
    const float a = std::array{1e8F, -1e8F, 1.F}[world.pe()];
    const float b = 1;
    for (const int64_t rows : {1, 2, 600}) {
      std::vector<float> out(rows);
      matmul_all_reduce(world, {out.data(), {rows, 1}}, {&a, {rows, 1}, {0, 0}}, {&b, {1, 1}});
      EXPECT_THAT(out, testing::Each(1));
    }
    EXPECT_EQ(scattered_rows(world, 2).count, world.pe() < 2 ? 1 : 0);
    EXPECT_EQ(scattered_rows(world, 7).first, 3 * world.pe());
  });
}

TEST_P(Matmul, BadOrUnequalArgumentsAreErrorsOnAll) {
  run(2, [](Team& world) {
    Values out(DType::kFloat32, {100});
    const Values ones = [] {
      Values values(DType::kFloat32, {100});
      values.fill(1);
      return values;
    }();
    const auto result = [&](int64_t rows, int64_t columns) {
      return TensorView(out.at(0), DType::kFloat32, {rows, columns});
    };
    const auto in = [&](int64_t rows, int64_t columns, DType type = DType::kFloat32) {
      return ConstTensorView(ones.at(0), type, {rows, columns});
    };
    const auto fails = [&](const std::function<void()>& call, const std::string& phrase,
                           ErrorCode code = ErrorCode::kInvalidArgument) {
      const auto good = [&] { matmul_all_reduce(world, result(4, 5), in(4, 3), in(3, 5)); };
      expect_error(world.pe() == 1 ? call : good, code, 1, {phrase});
      EXPECT_EQ(out[0], 0);
    };
    const DType int8 = DType::kInt8;
    fails([&] { matmul_all_reduce(world, result(6, 5), in(6, 3), in(3, 5)); }, "M=6", ErrorCode::kMismatch);
    fails([&] { matmul_all_reduce(world, result(4, 5), in(4, 2), in(3, 5)); }, "a has 2 columns, and b has 3 rows");
    fails([&] { matmul_all_reduce(world, result(4, 5), in(4, 3, DType::kFloat16), in(3, 5)); },
          "a is fp16 and b is fp32");
    fails([&] { matmul_all_reduce(world, result(4, 5), in(4, 3, int8), in(3, 5, int8)); },
          "b_scales has shape [], expected [5]");
    fails([&] { matmul_reduce_scatter(world, result(4, 5), in(4, 3), in(3, 5)); },
          "out has shape [4, 5], expected [2, 5]");
    fails(
        [&] {
          matmul_all_reduce(world, {out.at(0), DType::kFloat32, {4, 5}, {4, 1}}, in(4, 3), in(3, 5));
        },
        "the strides of out make its elements overlap");
    expect_error([&] { all_gather_matmul(world, result(8 - world.pe(), 5), in(4, 3), in(3, 5)); },
                 ErrorCode::kInvalidArgument, 1, {"out has shape [7, 5], expected [8, 5]"});
    all_gather_matmul(world, result(8, 5), in(4, 3), in(3, 5));
    EXPECT_EQ(out[39], 3);
  });
}

TEST(MatmulFaults, APeKilledInsideAnyOperatorIsNamed) {
  for (int which = 0; which < 4; ++which) {
    const auto body = [&](const InitOptions& options) {
      const Team world = init(options);
      const Values in(DType::kFloat32, {400, 400});
      Values out(DType::kFloat32, {400, 400});
      const TensorView half(out.at(0), DType::kFloat32, {200, 400});
      if (world.pe() == 1) kill_self_after(30ms);
      const auto loop = [&] {
        for (;;) {
          if (which == 0) matmul_reduce_scatter(world, half, in.view(), in.view());
          if (which == 1) matmul_all_reduce(world, out.view(), in.view(), in.view());
          if (which == 2) all_gather_matmul(world, out.view(), {in.at(0), DType::kFloat32, {200, 400}}, in.view());
          if (which == 3) world.all_reduce(out.view(), in.view());
        }
      };
      expect_lost(loop, 1);
    };
    EXPECT_THAT(run_processes(2, body), testing::ElementsAre(0, kKilled));
  }
}

}  // namespace
}  // namespace symfuse::test
