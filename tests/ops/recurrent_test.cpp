#include <cmath>

#include "ops/moe_model.h"
#include "support/properties.h"

namespace symfuse::test {
namespace {

constexpr int64_t kSequences = 2;

TensorView tokens_of(Values& all, RowRange tokens) {
  return {all.at(tokens.first * all.view().stride(1)),
          DType::kFloat32,
          {kSequences, tokens.count, all.size(2), all.size(3)},
          all.view().strides()};
}

struct DeltaCase {
  DeltaCase(int64_t tokens, int64_t key_heads, int64_t heads, int64_t key_size, int64_t size, bool decays_by_element) {
    std::mt19937_64 random(tokens);
    const auto normal = [&](const Dims& shape, float deviation = 1) {
      return Values::random(DType::kFloat32, shape, random, deviation);
    };
    q = normal({kSequences, tokens, key_heads, key_size});
    k = normal({kSequences, tokens, key_heads, key_size}, 1 / std::sqrt(static_cast<float>(key_size)));
    v = normal({kSequences, tokens, heads, size});
    log_decay = normal({kSequences, tokens, heads, decays_by_element ? key_size : 1}, 0.1F);
    beta = normal({kSequences, tokens, heads, 1}, 0.3F);
    state = normal({kSequences, heads, size, key_size});
    out = Values(DType::kFloat32, v.view().shape());
  }

  void run(const Team& team, RowRange tokens, const RecurrentOptions& options = {}) {
    const auto part = [&](Values& all) { return tokens_of(all, tokens); };
    gated_delta(team, part(out), state.view(), {part(q), part(k), part(v), part(log_decay), part(beta)}, options);
  }

  void run_by_definition() {
    const int64_t tokens = v.size(1);
    const int64_t heads = v.size(2);
    const int64_t width = k.size(3);
    for (int64_t row = 0; row < state.count() / width; ++row) {
      const int64_t head = row / v.size(3) % heads;
      std::vector<double> values(width);
      for (int64_t i = 0; i < width; ++i) values[i] = state[row * width + i];
      for (int64_t token = 0; token < tokens; ++token) {
        const auto at = [&](const Values& all, int64_t i) {
          const int64_t entry = (row / v.size(3) / heads * tokens + token) * all.size(2) + head % all.size(2);
          return entry * all.size(3) + i % all.size(3);
        };
        double recalled = 0;
        double read_out = 0;
        for (int64_t i = 0; i < width; ++i)
          recalled += (values[i] *= std::exp(log_decay[at(log_decay, i)])) * k[at(k, i)];
        const double change = beta[at(beta, 0)] * (v[at(v, row)] - recalled);
        for (int64_t i = 0; i < width; ++i) read_out += (values[i] += change * k[at(k, i)]) * q[at(q, i)];
        out.set(at(out, row), static_cast<float>(read_out / std::sqrt(width)));
      }
      for (int64_t i = 0; i < width; ++i) state.set(row * width + i, static_cast<float>(values[i]));
    }
  }

  Values q, k, v, log_decay, beta, state, out;
};

struct ScanCase {
  ScanCase(int64_t tokens, int64_t groups, int64_t heads, int64_t columns, int64_t size, bool decays_by_element) {
    std::mt19937_64 random(tokens);
    const auto normal = [&](const Dims& shape) { return Values::random(DType::kFloat32, shape, random, 1); };
    x = normal({kSequences, tokens, heads, size});
    dt = normal({kSequences, tokens, heads, 1});
    dt.set(0, 100);  // Its exponential overflows.
    a = normal({heads, decays_by_element ? columns : 1});
    for (int64_t i = 0; i < a.count(); ++i) a.set(i, -std::abs(a[i]));
    b = normal({kSequences, tokens, groups, columns});
    c = normal({kSequences, tokens, groups, columns});
    state = normal({kSequences, heads, size, columns});
    out = Values(DType::kFloat32, x.view().shape());
  }

  void run(const Team& team, RowRange tokens, const RecurrentOptions& options = {}) {
    const auto part = [&](Values& all) { return tokens_of(all, tokens); };
    selective_scan(team, part(out), state.view(), {part(x), part(dt), a.view(), part(b), part(c)}, options);
  }

  void run_by_definition() {
    const int64_t tokens = x.size(1);
    const int64_t heads = x.size(2);
    const int64_t size = x.size(3);
    const int64_t columns = b.size(3);
    std::vector<double> sums(out.count());
    for (int64_t i = 0; i < state.count(); ++i) {
      const int64_t row = i / columns % size;
      const int64_t head = i / columns / size % heads;
      double value = state[i];
      for (int64_t token = i / columns / size / heads * tokens, end = token + tokens; token < end; ++token) {
        const int64_t of_head = token * heads + head;
        const int64_t of_group = (token * b.size(2) + head * b.size(2) / heads) * columns + i % columns;
        const double step = std::log(1 + std::exp(double{dt[of_head]}));
        value *= std::exp(step * a[head * a.size(1) + i % a.size(1)]);
        value += step * x[of_head * size + row] * b[of_group];
        sums[of_head * size + row] += value * c[of_group];
      }
      state.set(i, static_cast<float>(value));
    }
    for (int64_t i = 0; i < out.count(); ++i) out.set(i, static_cast<float>(sums[i]));
  }

  Values x, dt, a, b, c, state, out;
};

template <class Case>
void check_any_shape() {
  check_property(40, [] {
    const int64_t tokens = draw(1, 40);
    const int64_t key_heads = draw(1, 2);
    const int64_t heads = key_heads * draw(1, 3);
    Case whole(tokens, key_heads, heads, draw_from<int64_t>({1, 7, 16, 37, 128}), draw(1, 70), draw(0, 1) == 1);
    Case exact = whole;
    Case in_parts = whole;
    const std::string isa = draw_from(machine_info().isas);
    whole.run(init({.pes = 1, .threads = 1, .isa = isa}), {0, tokens});
    exact.run_by_definition();
    RC_ASSERT(relative_error(whole.out, exact.out) < 1e-5);
    RC_ASSERT(relative_error(whole.state, exact.state) < 1e-5);

    const Team team = init({.pes = 1, .threads = draw<int>(1, 5), .isa = isa});
    const int64_t token = draw(0, tokens);
    const int64_t head = draw(0, heads);
    for (const RowRange some : {RowRange{0, token}, RowRange{token, tokens - token}}) {
      for (const RowRange own : {RowRange{head, heads - head}, RowRange{0, head}}) in_parts.run(team, some, {own});
    }
    RC_ASSERT(in_parts.out.bytes() == whole.out.bytes());
    RC_ASSERT(in_parts.state.bytes() == whole.state.bytes());
  });
}

TEST(GatedDelta, AnyShapeMatchesTheDefinitionWithTheSameBitsHoweverItIsCut) { check_any_shape<DeltaCase>(); }

TEST(SelectiveScan, AnyShapeMatchesTheDefinitionWithTheSameBitsHoweverItIsCut) { check_any_shape<ScanCase>(); }

TEST(SelectiveScan, ABadArgumentIsNamedAndChangesNothing) {
  ScanCase call(3, 2, 4, 8, 8, false);
  const Values before = call.state;
  call.a = Values(DType::kFloat32, {4, 3});
  expect_error([&] { call.run(init({.pes = 1}), {0, 3}); }, ErrorCode::kInvalidArgument, std::nullopt, {"[4, 3]"});
  EXPECT_EQ(call.state.bytes(), before.bytes());
}

TEST(GatedDelta, ABadArgumentIsNamedAndChangesNothing) {
  const Team world = init({.pes = 1});
  DeltaCase call(3, 2, 4, 8, 8, false);
  const Values before = call.state;
  const auto refused = [&](const std::function<void()>& attempt, const std::string& phrase) {
    expect_error(attempt, ErrorCode::kInvalidArgument, std::nullopt, {phrase});
  };
  refused([&] { call.run(world, {0, 3}, {RowRange{3, 2}}); }, "heads are 2 from 3 on");
  refused([&] { DeltaCase(3, 2, 3, 8, 8, false).run(world, {0, 3}); }, "v has 3 heads");
  const DeltaInputs inputs{call.q.view(), call.k.view(), call.v.view(), call.log_decay.view(), call.beta.view()};
  refused([&] { gated_delta(world, call.v.view(), call.state.view(), inputs); }, "overlap");
  EXPECT_EQ(call.state.bytes(), before.bytes());
}

}  // namespace
}  // namespace symfuse::test
