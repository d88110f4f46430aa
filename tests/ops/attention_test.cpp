// Attention's results: against fp64, and the same bits however a call is sliced or batched.

#include "support/attention.h"

#include "ops/attention_model.h"
#include "support/properties.h"

namespace symfuse::test {
namespace {

/// Past one round of all stripes.
constexpr int64_t kLong = 34'000;

SYMFUSE_ON_EACH_TRANSPORT(SlicedAttention);

void check_on_each_isa(const AttentionCase& drawn) {
  for (const std::string& isa : machine_info().isas) {
    const KvCache cache = drawn.filled_cache(init({.pes = 1, .threads = 2, .isa = isa}));
    RC_ASSERT(drawn.error_of(drawn.attend(cache), cache) <= 1);
  }
}

TEST(Attention, AnyCallMatchesFp64OnEachInstructionSet) {
  check_property(120, [] { check_on_each_isa(AttentionCase::drawn(400)); });
}

TEST(Attention, SoDoesALongContext) {
  check_property(12, [] { check_on_each_isa(AttentionCase::drawn(kLong)); });
}

/// The error that rounding q, k, v and the weights to bf16 would give, beside ours, in the mean of the squares.
std::pair<double, double> our_error_and_bf16s(const AttentionCase& call, const Team& team) {
  const KvCache cache = call.filled_cache(team);
  const Values out = call.attend(cache);
  const int64_t size = call.config.key_size;
  const int64_t count = call.k.size(0);
  const auto as_floats = [](const Values& array, DType first, DType second) {
    std::vector<float> floats(array.count());
    for (int64_t i = 0; i < array.count(); ++i) floats[i] = Values::round_to(second, Values::round_to(first, array[i]));
    return floats;
  };
  const auto reference = [&](DType products) {
    const std::vector q = as_floats(call.q, DType::kFloat32, products);
    const std::vector k = as_floats(call.k, DType::kFloat16, products);
    const std::vector v = as_floats(call.v, DType::kFloat16, products);
    std::vector<double> all;
    for (int64_t head = 0; head < call.heads(); ++head) {
      std::vector<double> scores(count);
      for (int64_t i = 0; i < count; ++i) scores[i] = dot(&q[head * size], &k[i * size], size) / std::sqrt(size);
      const Attended row = attend_exactly(scores, -kInfinity, size, [&](int64_t i) { return &v[i * size]; });
      all.insert(all.end(), row.values.begin(), row.values.end());
    }
    return all;
  };
  const std::vector exact = reference(DType::kFloat32);
  const std::vector rounded = reference(DType::kBFloat16);
  std::pair<double, double> squares;
  for (int64_t i = 0; i < out.count(); ++i) {
    squares.first += std::pow(out[i] - exact[i], 2);
    squares.second += std::pow(rounded[i] - exact[i], 2);
  }
  return squares;
}

TEST(Attention, SixteenBitsAreNoWorseThanBf16ProductsWhateverTheOutliers) {
  const Team world = init({.threads = 1});
  // The hard case for a row's one scale is a channel that is large in the keys and small in the queries.
  for (const float in_keys : {1, 30, 100, 200, 300, 3000}) {
    for (const float in_queries : {1 / in_keys, 1.F, 30.F}) {
      AttentionCase call({.kv_heads = 1, .key_size = 128}, 64, {{1, run_of(0, 1000)}});
      for (int64_t i = 5; i < call.k.count(); i += 128) call.k.set(i, in_keys * call.k[i]);
      for (int64_t i = 5; i < call.q.count(); i += 128) call.q.set(i, in_queries * call.q[i]);
      const auto [ours, theirs] = our_error_and_bf16s(call, world);
      EXPECT_LE(ours, theirs) << in_keys << " in the keys, " << in_queries << " in the queries";
    }
  }
}

TEST_P(SlicedAttention, AnyTeamGivesTheBitsOfOneThread) {
  check_property(48, [] {
    const AttentionCase drawn = AttentionCase::drawn(draw(0, 5) == 0 ? kLong / kSlowdown : 700);
    const Values alone = drawn.attend(drawn.filled_cache(init({.pes = 1, .threads = 1})));
    const int pes = draw<int>(1, 8);
    // The smaller workspace makes several rounds.
    const int64_t smallest = 20 * drawn.heads() * (4 * drawn.value_size() + 128) * 3;
    const InitOptions options{.threads = pes == 1 ? draw<int>(2, 64) : draw<int>(1, 3),
                              .workspace_bytes = draw(0, 1) == 0 ? smallest : 64 << 20};
    std::atomic<int> equal = 0;
    run(
        pes, [&](Team& world) { equal += drawn.attend(drawn.filled_cache(world)).bytes() == alone.bytes(); }, options);
    RC_ASSERT(equal == pes);
  });
}

TEST(Attention, ATokenHasTheSameBitsAloneAndWhereverItsRowsLie) {
  check_property(100, [] {
    AttentionCase drawn = AttentionCase::drawn(draw(0, 7) == 0 ? kLong / kSlowdown : 700);
    drawn.variants.causal = true;
    const Team world = init({.pes = 1, .threads = draw<int>(1, 5), .isa = draw_from(machine_info().isas)});
    const Values together = drawn.attend(drawn.filled_cache(world));

    const std::vector<int64_t> all_rows = run_of(0, drawn.config.capacity);
    std::ranges::sample(all_rows, drawn.rows.begin(), std::ssize(drawn.rows), drawn.random);
    std::ranges::shuffle(drawn.rows, drawn.random);
    const KvCache scattered = drawn.filled_cache(world);
    int64_t token = 0;
    for (std::size_t text = 0; text < drawn.texts.size(); ++text) {
      for (int64_t query = 0; query < drawn.texts[text].queries; ++query, ++token)
        RC_ASSERT(drawn.attend_alone(scattered, text, query).bytes() == together.take({token}).bytes());
    }
  });
}

TEST(Attention, WhatIsHiddenChangesNoBitWhicheverWayItIsHidden) {
  const Team world = init({.threads = 2});
  const KvCacheConfig config{.kv_heads = 2, .key_size = 32};
  constexpr int64_t kCount = 9000;

  AttentionCase windowed(config, 4, {{40, run_of(0, kCount)}});
  AttentionCase masked = windowed;
  windowed.variants.window = 4500;
  masked.variants.causal = false;
  masked.mask = Values(DType::kFloat16, {1, 40, kCount});
  for (int64_t i = 0; i < masked.mask.count(); ++i) {
    const int64_t distance = kCount - 40 + i / kCount - i % kCount;
    masked.mask.set(i, distance >= 0 && distance < 4500 ? 0 : -kInfinity);
  }
  const KvCache cache = windowed.filled_cache(world);
  EXPECT_EQ(masked.attend(cache).bytes(), windowed.attend(cache).bytes());

  for (const double kept : {0.01, 0.9}) {
    AttentionCase sparse(config, 4, {{1, run_of(0, kCount)}});
    sparse.variants.causal = false;
    sparse.add_mask(DType::kUInt8, false, kept);
    std::vector<int64_t> listed;
    std::ranges::copy_if(sparse.rows, std::back_inserter(listed),
                         [&](int64_t row) { return sparse.mask_bytes[row] != 0; });
    Values out(DType::kFloat32, {1, 8, 32});
    cache.attend(out.view(), sparse.q.view(), {{1, listed}});
    EXPECT_EQ(out.bytes(), sparse.attend(cache).bytes());
  }
}

TEST_P(SlicedAttention, ArraysGiveTheBitsOfACache) {
  check_property(24, [] {
    const auto [type, dtype] = draw_from<std::pair<KvType, DType>>(
        {{KvType::kF32, DType::kFloat32}, {KvType::kF16, DType::kFloat16}, {KvType::kBf16, DType::kBFloat16}});
    const int64_t batch = draw(1, 3);
    const int64_t queries = draw(1, 20);
    const int64_t count = draw(0, 600);
    const KvCacheConfig config{
        .kv_heads = draw(1, 3), .key_size = draw(1, 100), .value_size = draw(1, 100), .key_type = type};
    AttentionCase call(config, draw(1, 4), {static_cast<std::size_t>(batch), {queries, run_of(0, count)}});
    call.k = Values::random(dtype, call.k.view().shape(), call.random);
    call.v = Values::random(dtype, call.v.view().shape(), call.random);
    call.sinks = Values::random(dtype, {call.heads()}, call.random);
    if (draw(0, 1) == 0) call.add_mask(dtype, true, 0.5);
    const Values expected = call.attend(call.filled_cache(init({.pes = 1, .threads = 1})));

    // [batch * tokens, heads, size] as [batch, heads, tokens, size].
    const auto as_batch = [&](const auto& view) {
      const int64_t tokens = view.size(0) / batch;
      return std::decay_t<decltype(view)>(view.data(), view.dtype(), {batch, view.size(1), tokens, view.size(2)},
                                          {tokens * view.stride(0), view.stride(1), view.stride(0), 1});
    };
    AttentionOptions options = call.options();
    if (call.mask.count() > 0)
      options.mask = {options.mask.data(),
                      dtype,
                      {batch, call.heads(), queries, count},
                      {queries * count, batch * queries * count, count, 1}};
    const int pes = draw<int>(1, 5);
    std::atomic<int> equal = 0;
    run(pes, [&](Team& world) {
      Values out(DType::kFloat32, expected.view().shape());
      attention(world, as_batch(out.view()), as_batch(call.q.view()), as_batch(call.k.view()), as_batch(call.v.view()),
                options);
      equal += out.bytes() == expected.bytes();
    });
    RC_ASSERT(equal == pes);
  });
}

TEST(Attention, ATokenThatSeesNothingGivesZeros) {
  AttentionCase call({.kv_heads = 1, .key_size = 32}, 2, {{3, run_of(0, 200)}, {1, {}}});
  call.add_mask(DType::kFloat32, false, 0);
  call.sinks = Values(DType::kFloat32, {2});
  call.sinks.set(0, -kInfinity);
  EXPECT_THAT(call.attend(call.filled_cache(init())).bytes(), testing::Each(std::byte{0}));
}

TEST(Attention, WhatIsNotFiniteReachesOnlyTheQueriesThatSeeIt) {
  for (const std::string& isa : machine_info().isas) {
    const Team world = init({.threads = 2, .isa = isa});
    for (const KvType type : kKvTypes) {
      const AttentionCase clean({.kv_heads = 1, .key_size = 32, .key_type = type}, 2,
                                {{9, run_of(0, 300)}, {2, run_of(0, 50)}});
      const Values expected = clean.attend(clean.filled_cache(world));
      const auto expect_spoiled = [&](Values AttentionCase::*array, int64_t index, float bad, int64_t first,
                                      int64_t end) {
        AttentionCase call = clean;
        (call.*array).set(index, bad);
        const Values out = call.attend(call.filled_cache(world));
        for (int64_t i = 0; i < out.count(); ++i)
          ASSERT_TRUE(i >= first && i < end ? std::isnan(out[i]) : out[i] == expected[i]) << isa << name_of(type) << i;
      };
      // Row 295 is the first sequence's fifth query.
      for (const float bad : {NAN, INFINITY, -INFINITY}) {
        expect_spoiled(&AttentionCase::k, 295 * 32 + 7, bad, 4 * 64, 9 * 64);
        expect_spoiled(&AttentionCase::v, 295 * 32 + 7, bad, 4 * 64, 9 * 64);
      }
      expect_spoiled(&AttentionCase::q, 3 * 32 + 7, NAN, 3 * 32, 4 * 32);
    }
  }
}

}  // namespace
}  // namespace symfuse::test
