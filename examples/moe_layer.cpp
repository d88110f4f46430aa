// Eight experts, spread over however many PEs there are. PE 0's output has the same bits for any number.
//
//     symfuse run -n 3 ./moe_layer

#include <cinttypes>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include <symfuse/symfuse.h>

constexpr std::int64_t kExperts = 8;
constexpr std::int64_t kHidden = 256;
constexpr std::int64_t kIntermediate = 96;

/// Stands in for a checkpoint, or for the layer before.
void append_random(std::vector<float>& values, std::int64_t count, std::int64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal(0, 0.2F);
  for (std::int64_t i = 0; i < count; ++i) values.push_back(normal(random));
}

symfuse::MoeLayer load_layer(const symfuse::Team& world) {
  const std::vector<std::int64_t> mine = symfuse::local_experts(world, kExperts);
  std::vector<float> gate_up;
  std::vector<float> down;
  for (const std::int64_t expert : mine) {
    append_random(gate_up, 2 * kIntermediate * kHidden, 2 * expert);
    append_random(down, kHidden * kIntermediate, 2 * expert + 1);
  }
  const symfuse::MoeConfig config{.num_experts = kExperts,
                                  .hidden_size = kHidden,
                                  .intermediate_size = kIntermediate,
                                  .dtype = symfuse::DType::kFloat32,
                                  .quantize = symfuse::Quantization::kInt8};
  const symfuse::MoeWeights weights{.gate_up = {{gate_up.data(), {std::ssize(mine), 2 * kIntermediate, kHidden}}},
                                    .down = {{down.data(), {std::ssize(mine), kHidden, kIntermediate}}}};
  return {world, config, weights};  // It packs a copy, so the vectors may go.
}

int main() try {
  const symfuse::Team world = symfuse::init();
  symfuse::MoeLayer moe = load_layer(world);

  const std::int64_t tokens = 4 + world.pe();  // Each PE brings its own, and any number.
  std::vector<float> x;
  append_random(x, tokens * kHidden, 100 + world.pe());
  std::vector<std::int32_t> ids(tokens * 2);
  for (std::size_t slot = 0; slot < ids.size(); ++slot) ids[slot] = static_cast<std::int32_t>(3 * slot % kExperts);
  const std::vector<float> weights(tokens * 2, 0.5F);
  std::vector<float> out(x.size());

  const symfuse::MoeStats& stats = moe.forward({out.data(), {tokens, kHidden}}, {x.data(), {tokens, kHidden}},
                                               {ids.data(), {tokens, 2}}, {weights.data(), {tokens, 2}});

  std::printf("PE %d: out[0] = %.9g; computed %" PRId64 " rows\n", world.pe(), out[0],
              std::accumulate(stats.rows_per_expert.begin(), stats.rows_per_expert.end(), std::int64_t{0}));
  world.close();
} catch (const symfuse::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
