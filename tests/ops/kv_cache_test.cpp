// What a cache stores, and the calls that it and `attention` refuse.

#include <map>

#include "ops/attention_model.h"
#include "support/properties.h"

namespace symfuse::test {
namespace {

SYMFUSE_ON_EACH_TRANSPORT(KvCacheRows);

TEST_P(KvCacheRows, AnyWritesCopiesAndDropsReadBackAsAMapHasThem) {
  check_property(18, [] {
    const KvCacheConfig config{900, draw(1, 3), 64, 32, draw_from(kKvTypes), draw_from(kKvTypes)};
    const int64_t key_bytes = config.kv_heads * bytes_of(config.key_type, 64);
    const int64_t value_bytes = config.kv_heads * bytes_of(*config.value_type, 32);
    const auto seed = draw(0, 1000);
    const auto body = [&](Team& world) {
      std::mt19937_64 random(seed);
      KvCache cache(world, config);
      std::map<int64_t, std::vector<std::uint8_t>> stored;
      std::vector<std::uint8_t> bytes;
      const auto views = [&](int64_t count) {
        bytes.resize(count * (key_bytes + value_bytes) + key_bytes);
        const auto view = [&](int64_t offset, int64_t row) {
          const int64_t size = row / config.kv_heads;
          return TensorView(&bytes[offset], {count, config.kv_heads, size}, {key_bytes + value_bytes, size, 1});
        };
        return std::pair(view(0, key_bytes), view(key_bytes, value_bytes));
      };
      const auto row_in_bytes = [&](int64_t i) {
        return std::vector(&bytes[i * (key_bytes + value_bytes)], &bytes[(i + 1) * (key_bytes + value_bytes)]);
      };
      std::vector<int64_t> filled;
      for (int step = 0; step < 12; ++step) {
        std::vector<int64_t> rows = run_of(0, config.capacity);
        std::ranges::shuffle(rows, random);
        rows.resize(random() % 300);
        if (step % 3 == 0) {
          const auto [k, v] = views(std::ssize(rows));
          std::ranges::generate(bytes, std::ref(random));
          cache.write(rows, RowRange{static_cast<int64_t>(random() % 5000), std::ssize(rows)}, k, v);
          for (int64_t i = 0; i < std::ssize(rows); ++i) stored[rows[i]] = row_in_bytes(i);
        } else if (step % 3 == 1) {
          std::erase_if(filled, [&](int64_t row) { return std::ranges::count(rows, row) > 0; });
          filled.resize(std::min(rows.size(), filled.size()));
          rows.resize(filled.size());
          cache.copy(rows, filled);
          for (std::size_t i = 0; i < rows.size(); ++i) stored[rows[i]] = stored[filled[i]];
        } else {
          cache.drop(rows);
          for (const int64_t row : rows) stored.erase(row);
        }
        filled.clear();
        for (const auto& [row, contents] : stored) filled.push_back(row);
        const auto [k, v] = views(std::ssize(filled));
        cache.read(k, v, filled);
        for (int64_t i = 0; i < std::ssize(filled); ++i) EXPECT_EQ(row_in_bytes(i), stored[filled[i]]);
        std::vector<int64_t> held = {cache.held_bytes()};
        world.all_reduce(held, held);
        EXPECT_GE(held[0], std::ssize(filled) * (key_bytes + value_bytes));
        EXPECT_LE(held[0], std::ssize(filled) * (key_bytes + value_bytes + 16 * config.kv_heads));
      }
    };
    run(draw<int>(1, 5), body, {.threads = 2, .workspace_bytes = 100'000});
    RC_ASSERT(!testing::Test::HasFailure());
  });
}

TEST(KvCache, FloatsAreRoundedAsWeightsOfTheSameTypeAre) {
  const Team world = init();
  for (const KvType type : kKvTypes) {
    const AttentionCase call({.kv_heads = 1, .key_size = 96, .key_type = type, .latent = true}, 1,
                             {{0, run_of(0, 40)}});
    Values expected(DType::kFloat32, {40, 96});
    if (type == KvType::kQ8_0 || type == KvType::kQ4_0) {
      dequantize(expected.view(), {{call.k.at(0), DType::kFloat32, {40, 96}}},
                 type == KvType::kQ8_0 ? Quantization::kQ8_0 : Quantization::kQ4_0);
    } else {
      for (int64_t i = 0; i < expected.count(); ++i)
        expected.set(i, Values::round_to(static_cast<DType>(type), call.k[i]));
    }
    Values k(DType::kFloat32, {40, 1, 96});
    call.filled_cache(world).read(k.view(), {}, call.rows);
    for (int64_t i = 0; i < k.count(); ++i) ASSERT_EQ(k[i], expected[i]) << name_of(type);
  }
}

TEST(KvCache, ACopyKeepsItsPositionsAndSequencesMayShareRows) {
  run_threads(3, [](Team& world) {
    AttentionCase call({.kv_heads = 2, .key_size = 32}, 2, {{1, run_of(70, 500)}, {1, {}}});
    KvCache cache = call.filled_cache(world);
    const Values before = call.attend(cache);
    cache.copy(RowRange{600, 200}, RowRange{300, 200});
    std::vector<int64_t> forked = run_of(0, 300);
    for (const int64_t row : run_of(600, 200)) forked.push_back(row);
    Values out(DType::kFloat32, {2, 4, 32});
    cache.attend(out.view(), call.q.take({0, 0}).view(), {{1, forked}, {1, RowRange{0, 500}}});
    EXPECT_EQ(out.bytes(), before.take({0, 0}).bytes());
  });
}

/// Only the last PE's call is bad, and all get the error.
class AttentionErrors : public testing::Test {
 protected:
  struct Calls {
    const Team& world;
    AttentionCase call{{.kv_heads = 2, .key_size = 32}, 2, {{2, run_of(0, 300)}}};
    KvCache cache = call.filled_cache(world);
    Values out = call.attend(cache);

    void refused(const std::string& phrase, const std::function<void()>& bad, const std::function<void()>& good,
                 ErrorCode code = ErrorCode::kInvalidArgument) const {
      const Values before = call.attend(cache);
      expect_error(world.pe() == 2 ? bad : good, code, 2, {phrase});
      EXPECT_EQ(call.attend(cache).bytes(), before.bytes());
    }
  };

  static void run(const std::function<void(Calls&)>& body) {
    run_threads(3, [&](Team& world) {
      Calls calls{world};
      body(calls);
    });
  }
};

TEST_F(AttentionErrors, BadCachesAreNamed) {
  run([](Calls& c) {
    const auto refused = [&](const std::string& phrase, const KvCacheConfig& config,
                             ErrorCode code = ErrorCode::kInvalidArgument) {
      c.refused(
          phrase, [&] { KvCache(c.world, config); },
          [&] {
            KvCache(c.world, {9, 1, 64});
          },
          code);
    };
    refused("capacity is 0", {0, 1, 64});
    refused("kv_heads is -1", {9, -1, 64});
    refused("key_size is 1025, expected 1 to 1024", {9, 1, 1025});
    refused("value_size is 80, and q4_0 needs a multiple of 32", {9, 1, 64, 80, KvType::kF16, KvType::kQ4_0});
    refused("cannot be 96 of f16 where the key is 64 of f16", {9, 1, 64, 96, KvType::kF16, {}, true});
    refused("key_type=q8_0", {9, 1, 64, {}, KvType::kQ8_0}, ErrorCode::kMismatch);
  });
}

TEST_F(AttentionErrors, BadRowsAreNamedAndNothingIsLost) {
  run([](Calls& c) {
    using List = std::vector<int64_t>;
    Values two(DType::kFloat32, {2, 2, 32});
    const auto write = [&](Indices rows, Indices positions, const ConstTensorView& k) {
      return [=, &c, &two] { c.cache.write(rows, positions, k, two.view()); };
    };
    const RowRange first{0, 2};
    const auto good = write(first, first, two.view());
    c.refused("rows[1] is 601, expected 0 to 600 (the cache's capacity)", write(RowRange{600, 2}, first, two.view()),
              good);
    c.refused("rows has row 7 twice", write(List{7, 7}, first, two.view()), good);
    c.refused("positions[1] is -1", write(first, List{0, -1}, two.view()), good);
    c.refused("3 positions for 2 rows", write(first, RowRange{0, 3}, two.view()), good);
    c.refused("k has shape [2, 4, 32], expected [2, 2, 32]", write(first, first, c.out.view()), good);
    c.refused("hash of the positions", write(first, RowRange{1, 2}, two.view()), good, ErrorCode::kMismatch);
    c.refused("hash of k and v", write(first, first, c.call.k.take({0, 1}).view()), good, ErrorCode::kMismatch);

    const auto copy = [&](int64_t to, int64_t from) {
      return [=, &c] { c.cache.copy(RowRange{to, 2}, RowRange{from, 2}); };
    };
    c.refused("from[1] is row 300, which is empty", copy(0, 299), copy(0, 2));
    c.refused("row 1 is both read and written", copy(0, 1), copy(0, 2));
    c.refused(
        "rows[0] is -1",
        [&] {
          c.cache.drop(RowRange{-1, 2});
        },
        [&] { c.cache.drop(first); });
    Values other = two;
    c.refused(
        "overlap", [&] { c.cache.read(two.view(), two.view(), first); },
        [&] { c.cache.read(two.view(), other.view(), first); });
  });
}

TEST_F(AttentionErrors, BadCallsAreNamed) {
  run([](Calls& c) {
    const Sequence all{2, RowRange{0, 300}};
    const ConstTensorView q = c.call.q.view();
    const auto attend = [&](const ConstTensorView& queries, const Sequence& sequence,
                            const AttentionOptions& options = {}) {
      return [=, &c] { c.cache.attend(c.out.view(), queries, {sequence}, options); };
    };
    const auto good = attend(q, all);
    c.refused("rows[300] is row 300, which is empty", attend(q, {2, RowRange{0, 301}}), good);
    c.refused("rows[1] is 601, expected 0 to 600", attend(q, {2, std::vector<int64_t>{0, 601}}), good);
    c.refused("rows[2] has position 5 after 5", attend(q, {2, std::vector<int64_t>{0, 5, 5}}), good);
    c.refused("q has 2 tokens, and the sequences have 1", attend(q, {1, all.rows}), good);
    c.refused("sequence 0 has -1 queries", attend(q, {-1, all.rows}), good);
    c.refused("q is on cuda:0, and attention runs only on CPUs", attend(q.on({DeviceType::kCuda, 0}), all), good);
    c.refused("overlap", attend(c.out.view(), all), good);
    c.refused("window is 0", attend(q, all, {.window = 0}), good);
    c.refused("scale is nan", attend(q, all, {.scale = NAN}), good);
    c.refused("soft_cap is -1", attend(q, all, {.soft_cap = -1}), good);
    const std::vector<float> numbers = {0, INFINITY, 0, 0};
    c.refused("sinks[1] is inf", attend(q, all, {.sinks = numbers}), good);
    c.refused("mask has shape [2, 2], expected [1, 4, 2, 300]", attend(q, all, {.mask = {numbers.data(), {2, 2}}}),
              good);
    c.refused("hash of the options", attend(q, all, {.causal = false}), good, ErrorCode::kMismatch);
    c.refused("hash of the context", attend(q, {2, RowRange{0, 299}}), good, ErrorCode::kMismatch);
    c.refused("hash of q", attend(c.call.q.take({1, 0}).view(), all), good, ErrorCode::kMismatch);
  });
}

TEST_F(AttentionErrors, BadArraysAreNamed) {
  run([](Calls& c) {
    const std::vector<float> zeros(4096);
    Values out(DType::kFloat32, {1, 4, 3, 8});
    const auto attend = [&](const ConstTensorView& k, const Dims& v) {
      return [=, &c, &out, &zeros] {
        attention(c.world, out.view(), {zeros.data(), {1, 4, 3, 16}}, k, {zeros.data(), v});
      };
    };
    const ConstTensorView k(zeros.data(), {1, 2, 16, 16});
    const auto good = attend(k, {1, 2, 16, 8});
    c.refused("v has shape [1, 2, 15, 8], expected [1, 2, 16, 8]", attend(k, {1, 2, 15, 8}), good);
    c.refused("4 heads, expected a positive multiple of the 3 KV heads",
              attend({zeros.data(), {1, 3, 16, 16}}, {1, 3, 16, 8}), good);
    c.refused("k has a stride of 16 along its last axis", attend(k.transposed(), {1, 2, 16, 8}), good);
    c.refused("k=[1, 2, 9, 16]", attend({zeros.data(), {1, 2, 9, 16}}, {1, 2, 9, 8}), good, ErrorCode::kMismatch);
    c.refused("hash of the context", attend({c.call.k.at(0), DType::kFloat32, k.shape()}, {1, 2, 16, 8}), good,
              ErrorCode::kMismatch);
  });
}

}  // namespace
}  // namespace symfuse::test
