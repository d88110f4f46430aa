// The tables of bytes and messages in docs/network.md and docs/placement.md, against the counters.

#include <numeric>

#include "ops/moe_model.h"
#include "support/jobs.h"

namespace symfuse::test {
namespace {

constexpr int64_t kChunk = 256 << 10;

int64_t chunks(int64_t bytes) { return (bytes + kChunk - 1) / kChunk; }

/// What a PE sends for one call, beyond the opening exchange.
struct Formula {
  int64_t bytes;
  int64_t messages_per_peer;
  bool messages_at_most = false;
};

class Traffic : public testing::TestWithParam<int> {
 protected:
  static void run(const std::function<void(Team&)>& body) {
    run_threads(GetParam(), body, {.threads = 1, .transport = network_transport()});
  }

  static void expect(const Team& world, const char* name, const Formula& formula, const std::function<void()>& call) {
    call();  // The workspace may have to grow.
    const NetworkTraffic before = network_traffic(world);
    call();
    const NetworkTraffic after = network_traffic(world);
    world.barrier();  // Or the answer to a quick peer's goodbye would be counted.
    const int64_t peers = world.size() - 1;
    const int64_t messages = after.messages - before.messages - peers;
    const int64_t control = after.bytes - before.bytes - formula.bytes;
    EXPECT_GE(control, 8 * peers) << name;
    EXPECT_LE(control, 48 * peers) << name;
    EXPECT_LE(messages, formula.messages_per_peer * peers) << name;
    EXPECT_GE(messages, formula.messages_at_most ? 0 : formula.messages_per_peer * peers) << name;
  }
};

INSTANTIATE_TEST_SUITE_P(, Traffic, testing::Values(2, 4, 8, 16), testing::PrintToStringParamName());

TEST_P(Traffic, CollectivesMoveWhatARingWould) {
  run([](Team& world) {
    const int64_t pes = world.size();
    const int64_t n = 105 * 8192;  // All of the PEs can share it evenly, and so can all but one.
    std::vector<char> whole(n);
    std::vector<char> other(n);
    std::vector<char> mine(n / pes);
    const int64_t ring = n / pes * (pes - 1);
    const int64_t rounds = chunks(n / pes);
    expect(world, "barrier", {0, 0}, [&] { world.barrier(); });
    expect(world, "all_gather", {ring, 1}, [&] { world.all_gather(whole, mine); });
    expect(world, "reduce_scatter", {ring, rounds}, [&] { world.reduce_scatter(mine, whole); });
    expect(world, "all_to_all", {ring, rounds}, [&] { world.all_to_all(whole, other); });
    expect(world, "all_reduce", {2 * ring, 2 * rounds}, [&] { world.all_reduce(whole, whole); });
    const bool root = world.pe() == 1;
    const bool two = pes == 2;
    expect(world, "broadcast", {root ? n : n - n / (pes - 1), two ? 1 : 1 + 2 * chunks(n / (pes - 1))},
           [&] { world.broadcast(whole, 1); });
    expect(world, "reduce", {root ? (two ? 0 : ring) : n, two ? chunks(n) : 1 + 2 * rounds},
           [&] { world.reduce(whole, other, 1); });
  });
}

TEST_P(Traffic, ShortPiecesRideInTheOpeningToTheirReadersAlone) {
  run([](Team& world) {
    const int64_t piece = (32 << 10) / (world.size() - 1);
    std::vector<char> whole(piece * world.size());
    std::vector<char> other(whole.size());
    std::vector<char> mine(piece);
    const int64_t sent = piece * (world.size() - 1);
    expect(world, "reduce_scatter", {sent, 0}, [&] { world.reduce_scatter(mine, whole); });
    expect(world, "all_to_all", {sent, 0}, [&] { world.all_to_all(whole, other); });
    expect(world, "reduce", {world.pe() == 1 ? 0 : piece, 0}, [&] { world.reduce(mine, mine, 1); });
  });
}

TEST_P(Traffic, MatmulsSendEachRowOnce) {
  run([](Team& world) {
    constexpr int64_t kRows = 1440;
    constexpr int64_t kDepth = 30;  // With its scale, a row of A fills a cache line.
    constexpr int64_t kColumns = 128;
    const int64_t own = kRows / world.size();
    const int64_t others = kRows - own;
    const Values a(DType::kBFloat16, {kRows, kDepth});
    const Values own_a(DType::kBFloat16, {own, kDepth});
    const Values b(DType::kBFloat16, {kDepth, kColumns});
    Values part(DType::kBFloat16, {own, kColumns});
    Values whole(DType::kBFloat16, {kRows, kColumns});
    expect(world, "matmul_reduce_scatter", {4 * others * kColumns, 8, true},
           [&] { matmul_reduce_scatter(world, part.view(), a.view(), b.view()); });
    expect(world, "matmul_all_reduce", {(4 + 2) * others * kColumns, 16, true},
           [&] { matmul_all_reduce(world, whole.view(), a.view(), b.view()); });
    expect(world, "all_gather_matmul", {others * (2 * kDepth + 4), 1 + 8, true},
           [&] { all_gather_matmul(world, whole.view(), own_a.view(), b.view()); });
  });
}

TEST_P(Traffic, ATokenCrossesToAPeOnce) {
  constexpr int64_t kTokens = 32;
  constexpr int64_t kHidden = 64;
  const int pes = GetParam();
  const Model model({int64_t{4} * pes, kHidden, 16, DType::kBFloat16}, false);
  run([&](Team& world) {
    MoeLayer layer = model.layer(world);
    // Each token names three experts of the next PE, and one of its own.
    Tokens tokens = model.tokens(kTokens, 4);
    for (int64_t i = 0; i < 4 * kTokens; ++i)
      tokens.ids[i] = int64_t{4} * ((world.pe() + (i % 4 < 3 ? 1 : 0)) % pes) + i % 4;
    const int64_t rows = 3 * kTokens;
    expect(world, "moe", {kTokens * 2 * kHidden + rows * (2 * kHidden + 8), 4, true}, [&] { forward(layer, tokens); });
  });
}

TEST_P(Traffic, RowsThatWillBeQuantizedTravelInInt8) {
  const int64_t pes = GetParam();
  const int64_t width = 64 * pes;
  const int64_t blocks = width / 32 * 44;
  const Model model({1, width, width, DType::kBFloat16}, false);
  run([&](Team& world) {
    const MoeConfig config{.num_experts = 1,
                           .hidden_size = width,
                           .intermediate_size = width,
                           .dtype = DType::kBFloat16,
                           .quantize = Quantization::kInt8,
                           .placement = Placement::sliced(),
                           .quantize_activations = true};
    MoeLayer layer(world, config, {{model.gate_up.view()}, {model.down.view()}});
    Tokens token = model.tokens(1, 1);
    token.ids[0] = 0;
    const int64_t pooled = (blocks + 8 + 63) / 64 * 64;
    const int64_t intermediates = pes * 128;  // 88 bytes of each PE's token.
    expect(world, "moe", {(pes - 1) * (pooled + intermediates + 2 * width / pes), 3}, [&] { forward(layer, token); });

    const Linear linear(world, {{model.down.at(0), DType::kBFloat16, {width, width}}},
                        {.quantize = Quantization::kInt8, .quantize_activations = true});
    Values out = token.x;
    expect(world, "linear", {(pes - 1) * ((blocks + 63) / 64 * 64 + 2 * width / pes), 2},
           [&] { linear.forward(out.view(), token.x.view()); });
  });
}

/// What all PEs together send in one step.
struct Step {
  int64_t bytes;
  int64_t messages;
};

/// PE 0 brings one token, or all do. It names the first expert, in PE 0's group, and the second, in the next group.
TEST_P(Traffic, SlicedLayersTakeOnlyTheStepsThatTheyNeed) {
  const int64_t pes = GetParam();
  const int64_t width = 64 * pes;
  const int64_t row = 2 * width;
  const Model model({2, width, width, DType::kBFloat16}, false);
  run([&](Team& world) {
    const auto expect_in_all = [&](int64_t bytes, int64_t messages, const std::function<void()>& call) {
      call();
      const NetworkTraffic before = network_traffic(world);
      call();
      const NetworkTraffic after = network_traffic(world);
      std::vector sums = {after.bytes - before.bytes, after.messages - before.messages};
      world.all_reduce(sums, sums);
      const int64_t openings = pes * (pes - 1);
      EXPECT_GE(sums[0] - bytes, 8 * openings);
      EXPECT_LE(sums[0] - bytes, 24 * openings + 64 * pes);
      EXPECT_EQ(sums[1], openings + messages);
    };
    for (const bool same : {false, true}) {
      Tokens token = model.tokens(same || world.pe() == 0 ? 1 : 0, 2);
      std::iota(token.ids.begin(), token.ids.end(), 0);
      for (const int64_t size : {int64_t{1}, int64_t{2}, pes}) {
        SCOPED_TRACE(testing::Message() << "groups of " << size << (same ? ", same tokens" : ""));
        const int64_t groups = pes / size;
        const int64_t apart = groups > 1 ? 1 : 0;
        const Step pool{(size - 1) * row, size - 1};
        const Step tokens{apart * size * row, size * (groups - 1 + apart)};
        const Step intermediates{2 * (size - 1) * row, (1 + apart) * size * (size - 1)};
        const Step results{apart * row, size * (groups - 1 + apart)};
        const Step outputs = same ? Step{(pes - 1) * row, pes * (pes - 1)} : Step{row - row / size, size - 1};
        Step sum{0, 0};
        for (const Step& step : {same ? sum : pool, same ? sum : tokens, intermediates, results, outputs})
          sum = {sum.bytes + step.bytes, sum.messages + step.messages};
        MoeLayer layer = model.layer(
            world, Placement::sliced(static_cast<int>(size), Placement::from_owners({0, static_cast<int>(apart)})));
        expect_in_all(sum.bytes, sum.messages, [&] { forward(layer, token, {.same_tokens = same}); });
      }
      const Linear linear(world, {{model.down.at(0), DType::kBFloat16, {width, width}}});
      Values out = token.x;
      expect_in_all(same ? (pes - 1) * row : (pes - 1) * row + row - row / pes, (same ? pes : 2) * (pes - 1),
                    [&] { linear.forward(out.view(), token.x.view(), {same}); });
    }
  });
}

}  // namespace
}  // namespace symfuse::test
