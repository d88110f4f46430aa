// The MoE layer's rate on whatever job it is started as. scaling.py chooses the jobs.
//
//     bench_scaling int8|q4_k sliced|whole LAYERS TOKENS...

#include <cmath>
#include <iostream>
#include <stdexcept>

#include <nlohmann/json.hpp>

#include "cold_layers.h"

namespace bench {
namespace {

constexpr double kSampleSeconds = 0.05;

void measure_rate(const symfuse::Team& world, const Sampler& sampler, int64_t tokens) {
  sampler(tokens, 1);  // Grows the workspace.
  const int calls = static_cast<int>(std::ceil(kSampleSeconds / sampler(tokens, 1).seconds));
  Samples token_rates;
  Samples byte_rates;
  for (int round = 0; round < rounds(); ++round) {
    const Sample sample = sampler(tokens, calls);
    token_rates.push_back(static_cast<double>(calls * tokens) / sample.seconds);
    byte_rates.push_back(static_cast<double>(sample.weight_bytes_read) / sample.seconds);
  }
  int threads = world.threads();
  world.all_reduce({&threads, {1}}, {&threads, {1}});
  if (world.pe() != 0) return;
  const nlohmann::ordered_json line = {{"tokens", tokens},
                                       {"threads", threads},
                                       {"tokens_per_second", quantile(token_rates, 0.5)},
                                       {"bytes_per_second", quantile(byte_rates, 0.5)}};
  std::cout << line << '\n' << std::flush;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return guarded([&] {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (words.size() < 4 || !format_named(words[0]) || (words[1] != "sliced" && words[1] != "whole"))
      throw std::invalid_argument("usage: bench_scaling int8|q4_k sliced|whole LAYERS TOKENS...");
    const symfuse::Team world = symfuse::init();
    const Sampler sampler = cold_moe_layers(
        world, *format_named(words[0]), world.size() == 1 ? TokensOn::kFirstPe : TokensOn::kEveryPe,
        words[1] == "sliced" ? symfuse::Placement::sliced() : symfuse::Placement(), std::stoi(words[2]));
    for (std::size_t i = 3; i < words.size(); ++i) measure_rate(world, sampler, std::stoi(words[i]));
    world.close();
  });
}
