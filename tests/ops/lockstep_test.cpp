#include <thread>

#include "ops/attention_model.h"
#include "ops/moe_model.h"
#include "support/spread.h"

namespace symfuse::test {
namespace {

/// All kinds of calls that a `Lockstep` concerns, at sizes below and above its own workspace, and a collective.
std::vector<std::vector<std::byte>> run_layers(const Team& team, bool in_lockstep) {
  std::mt19937_64 random(4);
  const Values weight = Values::random(DType::kFloat32, {2000, 32}, random);
  const Linear linear(team, {weight.view()});
  const Model model({.num_experts = 4, .hidden_size = 130, .intermediate_size = 70, .dtype = DType::kFloat16}, false);
  MoeLayer moe = model.layer(team, Placement::sliced());
  const AttentionCase attention({.capacity = 300, .kv_heads = 1, .key_size = 32}, 2, {{3, run_of(0, 300)}});

  std::optional<Lockstep> lockstep;
  if (in_lockstep) lockstep.emplace(team);
  std::vector<std::vector<std::byte>> results;
  for (const int64_t tokens : {1, 2, 150, 0, 1, 150, 3}) {
    const Values x = Values::random(DType::kFloat32, {tokens, 32}, random);
    Values out(DType::kFloat32, {tokens, 2000});
    if (tokens % team.size() == team.pe()) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    for (int repeat = 0; repeat < 2; ++repeat) linear.forward(out.view(), x.view(), {.same_tokens = true});
    results.push_back(out.bytes());
    results.push_back(forward(moe, model.tokens(tokens, 2, tokens), {.same_tokens = true}).bytes());
    results.push_back(attention.attend(attention.filled_cache(team)).bytes());
    linear.forward(out.view(), x.view());
    results.push_back(out.bytes());
  }
  return results;
}

SYMFUSE_ON_EACH_TRANSPORT(InLockstep);

TEST_P(InLockstep, CallsGiveTheSameBits) {
  const auto expected = run_layers(init({.pes = 1}), false);
  run(3, [&](Team& world) { EXPECT_TRUE(run_layers(world, true) == expected); });
}

TEST(Lockstep, ABadArgumentFailsTheJobOnlyWhileItLives) {
  run_threads(2, [&](Team& world) {
    std::mt19937_64 random(4);
    const Linear linear(world, {Values::random(DType::kFloat32, {128, 32}, random).view()});
    const Values x = Values::random(DType::kFloat32, {1, 32 + world.pe()}, random);
    Values out(DType::kFloat32, {1, 128});
    const auto call = [&] { linear.forward(out.view(), x.view(), {.same_tokens = true}); };
    { const Lockstep over(world); }
    EXPECT_THROW(call(), Error);
    world.barrier();
    const Lockstep lockstep(world);
    EXPECT_THROW(call(), Error);
    EXPECT_THROW(world.barrier(), Error);
  });
}

}  // namespace
}  // namespace symfuse::test
