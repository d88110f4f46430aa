// What lets attention scale, counted at the sizes of real models. A small machine cannot time it.

#include <numeric>

#include "kernels/cpu/attention/tiles.h"
#include "kernels/cpu/isa.h"
#include "ops/attention/plan.h"
#include "ops/attention_model.h"

namespace symfuse::test {
namespace {

using namespace detail;

constexpr int64_t kContext = 32768;

/// The values do not matter, so all rows are the same one.
const std::vector<float> kRow(576);

KvCache cache_of(const Team& team, int64_t kv_heads, int64_t count) {
  KvCache cache(team, {.capacity = kMaxPositions, .kv_heads = kv_heads, .key_size = 32, .latent = true});
  cache.write(RowRange{0, count}, RowRange{0, count}, {kRow.data(), {count, kv_heads, 32}, {0, 0, 1}}, {});
  return cache;
}

AttentionProblem problem_of(int64_t heads, int64_t kv_heads, int64_t queries, int64_t count) {
  AttentionProblem problem;
  problem.rules = {{{KvType::kF16, 128}, {KvType::kF16, 128}}, heads / kv_heads, 1, 0, true, 2 * kMaxPositions};
  problem.q = {kRow.data(), {1, heads, queries, 128}, {0, 0, 0, 1}};
  problem.sequences.push_back({Context(RowRange{0, count}, nullptr, queries), {0, queries}});
  return problem;
}

/// For each of a PE's tasks, the queries times the columns of the tiles that it would multiply.
std::vector<int64_t> products_of(const AttentionProblem& problem, int pes, int rank, int threads) {
  AttentionPlan plan;
  plan.make(problem, ShardMap(problem.kv_heads(), pes), {0, problem.tokens()}, {rank, threads, 384});
  std::vector<float> scratch(1 << 18);
  std::vector<int64_t> products;
  for (const auto& [index, piece] : plan.tasks()) {
    const AttentionPlan::Block& block = plan.blocks()[index];
    const int64_t stripes = block.stripes.count / block.pieces;
    const auto* const row = reinterpret_cast<const std::byte*>(kRow.data());
    Carver carver(reinterpret_cast<std::byte*>(scratch.data()));
    TileWalk walk(*select_kernels("auto").attention, problem.rules, carver, block.queries.count);
    products.push_back(0);
    walk.run({block.sequence->context,
              {row, row},
              {},
              problem.by_query(problem.mask, block.kv_head, 0),
              nullptr,
              block.queries,
              block.stripes.part(piece * stripes, stripes)},
             [&](const Tile& tile, const Tile* /*next*/) {
               products.back() += walk.queries_of(tile.viewers).count * tile.columns.count;
             });
  }
  return products;
}

int64_t sum_of(const std::vector<int64_t>& numbers) { return std::reduce(numbers.begin(), numbers.end()); }

TEST(AttentionScaling, EachPeHoldsAndComputesAnEvenShare) {
  for (const int64_t kv_heads : {1, 2}) {
    const int64_t whole = cache_of(init(), kv_heads, kContext).held_bytes();
    for (const int pes : {2, 3, 4, 8, 16}) {
      const auto body = [&](Team& world) {
        const int64_t held = cache_of(world, kv_heads, kContext).held_bytes();
        EXPECT_LE(held * pes, whole * 105 / 100);
        for (const int64_t queries : {1, 512}) {
          const int64_t products = sum_of(products_of(problem_of(16, kv_heads, queries, kContext), pes, world.pe(), 4));
          const double share = static_cast<double>(products * pes) / static_cast<double>(16 * queries * kContext);
          EXPECT_NEAR(share, 1, 0.08);
          if (world.pe() == 0) std::cout << pes << " PEs: " << share << ", " << 1e2 * held * pes / whole << "%\n";
        }
      };
      run_threads(pes, body, {.threads = 1});
    }
  }
}

TEST(AttentionScaling, OneTokenGivesEachOf192ThreadsATask) {
  for (const auto& [heads, kv_heads] : {std::pair{16, 1}, {128, 1}, {16, 2}, {32, 4}}) {
    for (const int pes : {1, 2, 8}) {
      const std::vector products = products_of(problem_of(heads, kv_heads, 1, kContext), pes, pes - 1, 192 / pes);
      EXPECT_GE(products.size(), 192 / pes);
      EXPECT_THAT(products, testing::Each(products[0]));
    }
  }
}

TEST(AttentionScaling, ProductsAreInProportionToWhatIsSeen) {
  AttentionProblem windowed = problem_of(16, 1, 1, kContext);
  windowed.rules.window = 1000;
  EXPECT_EQ(sum_of(products_of(windowed, 1, 0, 2)), 16 * 1000);

  // An indexer keeps 2048 positions for each query, and others for the next.
  std::mt19937_64 random(1);
  std::vector<std::uint8_t> mask(8 * kContext);
  for (auto row = mask.begin(); row != mask.end(); row += kContext) {
    std::fill_n(row, 2048, 1);
    std::shuffle(row, row + kContext - 8, random);
  }
  AttentionProblem sparse = problem_of(128, 1, 8, kContext);
  sparse.mask = {mask.data(), {1, 128, 8, kContext}, {0, 0, kContext, 1}};
  EXPECT_EQ(sum_of(products_of(sparse, 1, 0, 2)), 128 * 8 * 2048);
}

TEST(AttentionScaling, ATokenSendsTheSameAtAnyContext) {
  for (const int64_t kv_heads : {1, 4}) {
    const auto body = [&](Team& world) {
      const KvCache cache = cache_of(world, kv_heads, kContext);
      std::vector<float> out(16 * 32);
      std::vector<int64_t> sent;
      for (const int64_t count : {1, 1, 128, 32768}) {
        const NetworkTraffic before = network_traffic(world);
        cache.attend({out.data(), {1, 16, 32}}, {kRow.data(), {1, 16, 32}}, {{1, RowRange{0, count}}});
        sent.push_back(network_traffic(world).bytes - before.bytes);
        world.barrier();
      }
      // To each of 3 peers: its own 4 outputs, and of a shared head the states of that peer's 4.
      const int formula = 3 * 4 * (32 * 4 + (kv_heads == 1 ? 32 * 4 + 64 : 0));
      sent.erase(sent.begin());  // The first call made the workspace.
      EXPECT_THAT(sent, testing::Each(testing::AllOf(testing::Ge(formula), testing::Le(formula + 3 * 48))));
    };
    run_threads(4, body, {.threads = 1, .transport = "tls"});
  }
}

}  // namespace
}  // namespace symfuse::test
