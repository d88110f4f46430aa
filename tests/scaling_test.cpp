// What lets the layer scale, counted at the sizes of real models. A small machine cannot time it.

#include <filesystem>
#include <fstream>

#include <nlohmann/json.hpp>

#include "kernels/cpu/gemm.h"
#include "ops/moe_model.h"
#include "runtime/group.h"
#include "support/spread.h"

namespace symfuse::test {
namespace {

/// The values do not matter, so all rows of the weights are the same one.
MoeLayer make_layer(const Team& team, MoeConfig config, const std::string& format = "") {
  static const std::vector<std::int8_t> zeros(8192);
  static const float scale = 1;
  config.quantize_activations = true;
  const auto matrix = [&](int64_t outputs, int64_t inputs) {
    if (format.empty()) return Weight{{zeros.data(), {outputs, inputs}, {0, 1}}, {&scale, {outputs}, {0}}};
    return Weight{.data = {zeros.data(), DType::kUInt8, {outputs, inputs / 256 * 144}, {0, 1}}, .format = format};
  };
  return MoeLayer::load(team, config, [&](int64_t /*expert*/) {
    return MoeWeights{matrix(2 * config.intermediate_size, config.hidden_size),
                      matrix(config.hidden_size, config.intermediate_size)};
  });
}

/// For tokens that each choose 8 different experts at random.
MoeStats run_tokens(MoeLayer& layer, const MoeConfig& config, int64_t count, int seed, bool same = false) {
  std::mt19937_64 random(seed);
  std::vector<int64_t> experts(config.num_experts);
  std::iota(experts.begin(), experts.end(), 0);
  Tokens tokens{{config.dtype, {count, config.hidden_size}}, {}, {DType::kFloat32, {count, 8}}};
  for (int64_t token = 0; token < count; ++token)
    std::sample(experts.begin(), experts.end(), std::back_inserter(tokens.ids), 8, random);
  return layer.forward(tokens.x.view(), tokens.x.view(), tokens.id_view(), tokens.weights.view(),
                       {.same_tokens = same});
}

TEST(Scaling, OneTokenIsSharedEvenlyAmongSlicedPes) {
  const MoeConfig config{9, 7168, 2048, DType::kBFloat16, {}, Placement::sliced()};
  const auto check = [&](int pes, const std::string& format, double bytes_per_weight) {
    const double even = 8 * 3 * 7168 * 2048 * bytes_per_weight / pes;
    const auto body = [&](Team& world) {
      MoeLayer layer = make_layer(world, config, format);
      const auto read = static_cast<double>(run_tokens(layer, config, world.pe() == 0 ? 1 : 0, 1).weight_bytes_read);
      EXPECT_GE(read, even);
      EXPECT_LE(read, 1.05 * even);
      if (world.pe() == 0) std::cout << pes << " PEs " << format << ": " << read / even << " of an even share\n";
    };
    run_threads(pes, body, {.threads = 1});
  };
  for (const int pes : {2, 4, 8, 16}) check(pes, "", 1);
  check(16, "q4_k", 144. / 256);
}

TEST(Scaling, ALongPromptReadsEachWeightOnceOnOnePeAndAtMostTwiceOnTwo) {
  for (const auto& [pes, placement] : {std::pair{1, Placement()}, {2, Placement()}, {2, Placement::sliced()}}) {
    const MoeConfig config{256, 7168, 64, DType::kBFloat16, {}, placement};
    run_threads(pes, [&](Team& world) {
      MoeLayer layer = make_layer(world, config);
      const auto check = [&](int64_t count, bool same) {
        const MoeStats stats = run_tokens(layer, config, count, same ? 0 : world.pe(), same);
        EXPECT_LE(stats.rounds, world.size());
        EXPECT_LE(stats.weight_bytes_read, world.size() * layer.weight_bytes());
        EXPECT_GT(stats.weight_bytes_read, 0.85 * static_cast<double>(layer.weight_bytes()));  // The rest is scales.
        if (world.pe() == 0) std::cout << world.size() << " PEs, " << count << " tokens: " << stats.rounds << '\n';
      };
      check(4096 / world.size(), false);
      if (world.size() == 1) return;
      check(world.pe() == 0 ? 4096 : 0, false);
      check(4096, true);
    });
  }
}

TEST(Scaling, MoreThreadsPackNoMoreOfA) {
  const MoeConfig config{16, 2048, 768, DType::kBFloat16};
  for (const char* format : {"", "q4_k"}) {
    const auto bytes_packed = [&](int threads) {
      const Team world = init({.pes = 1, .threads = threads});
      MoeLayer layer = make_layer(world, config, format);
      std::vector<int64_t> totals;
      for (const int64_t count : {1, 32, 512}) {
        run_tokens(layer, config, count, 1);
        totals.push_back(detail::Group::of(world).job().multiplier().bytes_packed());
      }
      return totals;
    };
    const PretendedMachine machine("package:2 numa:1 l3:12(size=32MB) l2:8(size=512KB) l1:1(size=32KB) core:1 pu:1");
    const std::vector<int64_t> with_two = bytes_packed(2);
    EXPECT_GT(with_two.back(), 512 * 8 * (2048 + 768));
    for (const int threads : {16, 192}) EXPECT_EQ(bytes_packed(threads), with_two);
  }
}

TEST(Scaling, OneTokenHasATaskForEachOf192ThreadsAndEveryEventNamesItsLayer) {
  const std::string path = testing::TempDir() + "tasks of " + std::to_string(::getpid()) + ".json";
  MoeConfig config{8, 2048, 768, DType::kBFloat16};
  config.name = "layers.\"3\"\n\\é";
  for (const char* format : {"", "q4_k"}) {
    const Team world = init({.pes = 1, .threads = 192, .trace = path});
    MoeLayer layer = make_layer(world, config, format);
    run_tokens(layer, config, 1, 1);
    const Values weight(DType::kFloat32, {4, 4});
    Values rows[] = {{DType::kFloat32, {5, 4}}, {DType::kFloat32, {5, 4}}};
    Linear(world, {weight.view()}, {.name = "q\xff"}).forward(rows[0].view(), rows[1].view());
    world.close();

    std::map<std::string, int> events;
    const nlohmann::json trace = nlohmann::json::parse(std::ifstream(path));
    for (const nlohmann::json& event : trace["traceEvents"]) {
      if (event["ph"] != "X" || !event.contains("args")) continue;
      const bool is_moe = event["args"]["layer"] == config.name;
      EXPECT_EQ(event["args"],
                (nlohmann::json{{"layer", is_moe ? config.name : "q\ufffd"}, {"tokens", is_moe ? 1 : 5}}));
      ++events[event["name"]];
    }
    EXPECT_GE(events["gate and up"], 192);
    EXPECT_GE(events["down"], 192);
    for (const char* name : {"moe", "weighted sum", "pack rows", "wait", "linear", "gemm"})
      EXPECT_GE(events[name], 1) << name;
  }
  std::filesystem::remove(path);
}

}  // namespace
}  // namespace symfuse::test
