// Calls here would compute for seconds. Their arrays repeat one row, or one value, so that they take no memory.

#include "ops/moe_model.h"
#include "support/jobs.h"

namespace symfuse::test {
namespace {

constexpr int64_t kWidth = 2048;
constexpr int64_t kTokens = 2048;
constexpr float kOne = 1;

ConstTensorView ones(const Dims& shape) {
  Dims strides = shape;
  for (int axis = 0; axis < strides.rank(); ++axis) strides[axis] = 0;
  return {&kOne, shape, strides};
}

/// A user who presses Ctrl-C as soon as `interrupt` has started its call.
class Interrupts : public testing::Test {
 protected:
  InitOptions options(int threads) {
    return {.threads = threads, .isa = "portable", .interrupted_computing = [this] { return pressed_; }};
  }

  void interrupt(const std::function<void()>& call, std::optional<int> pe = {}) {
    pressed_ = true;
    expect_error(call, ErrorCode::kInterrupted, pe, {"interrupted"});
    pressed_ = false;
  }

  static MoeLayer layer_of(const Team& team) {
    const int64_t held = 2 / team.size();
    return {team,
            {2, kWidth, kWidth, DType::kFloat32},
            {{ones({held, 2 * kWidth, kWidth})}, {ones({held, kWidth, kWidth})}}};
  }

  static Tokens tokens(int64_t count, int64_t slots) {
    Tokens batch{Values(DType::kFloat32, {count, kWidth}), {}, Values(DType::kFloat32, {count, slots})};
    for (int64_t i = 0; i < count * slots; ++i) batch.ids.push_back(i % 2);
    batch.x.fill(0.001);
    batch.weights.fill(1);
    return batch;
  }

 private:
  bool pressed_ = false;
};

TEST_F(Interrupts, APeThatIsAloneKeepsItsLayer) {
  for (const int threads : {1, 3}) {
    const Team world = init(options(threads));
    MoeLayer layer = layer_of(world);
    const Values before = forward(layer, tokens(1, 2));
    interrupt([&] { forward(layer, tokens(kTokens, 2)); });
    EXPECT_EQ(forward(layer, tokens(1, 2)).bytes(), before.bytes());
  }
}

TEST_F(Interrupts, OnSeveralPesTheJobFailsInTheNameOfTheInterruptedOne) {
  const auto body = [&](const InitOptions& identity) {
    InitOptions mine = options(1);
    std::tie(mine.pe, mine.pes, mine.rendezvous) = std::tie(identity.pe, identity.pes, identity.rendezvous);
    const Team world = init(mine);
    MoeLayer layer = layer_of(world);
    const Tokens batch = tokens(kTokens, 2);
    world.barrier();
    const auto call = [&] { forward(layer, batch); };
    world.pe() == 1 ? interrupt(call, 1) : expect_error(call, ErrorCode::kInterrupted, 1, {"moe: PE 1: interrupted"});
  };
  EXPECT_THAT(run_processes(2, body), testing::Each(0));
}

TEST_F(Interrupts, EveryOtherLongCallEnds) {
  const Team world = init(options(2));
  const int64_t rows = 4 * kTokens;
  const std::vector<float> row(1 << 20);
  const ConstTensorView x(row.data(), {rows, kWidth}, {0, 1});
  Values out(DType::kBFloat16, {rows, kWidth});
  const Linear linear(world, {ones({kWidth, kWidth})});
  const GroupedMatmul grouped(world, {ones({1, kWidth, kWidth})});
  const PackedMatrix packed(world, ones({kWidth, kWidth}));
  Values values(DType::kFloat32, {rows, 1});
  std::vector<std::int32_t> indices(rows);

  interrupt([&] { linear.forward(out.view(), x); });
  interrupt([&] { grouped.forward(out.view(), x, std::array<int64_t, 2>{0, rows}); });
  interrupt([&] { matmul_all_reduce(world, out.view(), x, packed); });
  interrupt([&] {
    topk(values.view(), {indices.data(), {rows, 1}}, {row.data(), {rows, 1 << 20}, {0, 1}}, 1, {.team = world});
  });
  const ConstTensorView context(row.data(), {1, 1, 1 << 17, 128}, {0, 0, 0, 1});
  interrupt([&] {
    attention(world, {out.at(0), out.type(), {1, 8, rows, 128}}, {row.data(), {1, 8, rows, 128}, {0, 0, 0, 1}}, context,
              context);
  });
  interrupt([&] { GroupedMatmul(world, {ones({256, kWidth, kWidth})}, {.quantize = Quantization::kInt8}); });
  world.barrier();
}

}  // namespace
}  // namespace symfuse::test
