// One task of attention on each instruction set, also those that run only in an emulator.

#include <random>

#include "kernels/cpu/attention/attender.h"
#include "kernels/each_isa.h"
#include "support/attention.h"

namespace symfuse::test {
namespace {

using namespace detail;

SYMFUSE_ON_EACH_ISA(AttentionKernel);

TEST_P(AttentionKernel, EveryTypeMatchesFp64WithAndWithoutAMask) {
  const KernelTable& table = *GetParam();
  constexpr int64_t kCount = 300;
  constexpr int64_t kQueries = 7;
  std::vector<float> scratch(1 << 18);
  std::mt19937_64 random(1);
  for (const KvType type : {KvType::kF32, KvType::kF16, KvType::kBf16, KvType::kQ8_0, KvType::kQ4_0}) {
    const KvFormat format{type, is_quantized(type) ? 96 : 77};
    const int64_t size = format.size;
    const auto floats = [&](int64_t rows) {
      std::vector<float> all(rows * size);
      std::ranges::generate(all, [&] { return std::normal_distribution<float>()(random); });
      return all;
    };
    const std::vector q = floats(kQueries);
    std::vector kv = floats(kCount + 1);
    std::vector<std::byte> rows((kCount + 1) * format.bytes());
    for (int64_t row = 0; row <= kCount; ++row) {
      format.narrow(table, &rows[row * format.bytes()], &kv[row * size]);
      const std::vector before(&kv[row * size], &kv[row * size] + size);
      format.kernels(table).widen(&kv[row * size], &rows[row * format.bytes()], size);
      for (int64_t i = 0; i < size; ++i) ASSERT_NEAR(kv[row * size + i], before[i], type == KvType::kQ4_0 ? 0.6 : 0.02);
    }

    for (const int kept : {1, 40}) {
      std::vector<std::uint8_t> mask(kCount);
      std::ranges::generate(mask, [&] { return random() % kept == 0; });
      const AttentionRules rules{{format, format}, 1, 0.2, 30, true, kCount};
      const Context context(RowRange{0, kCount}, nullptr, kQueries);
      Attender attender(table, rules, reinterpret_cast<std::byte*>(scratch.data()), kQueries);
      const States states = attender.spare_states();
      // A row's value is the next row's key.
      attender.run({.context = context,
                    .rows = {rows.data(), &rows[format.bytes()], format.bytes(), format.bytes()},
                    .q = {reinterpret_cast<const std::byte*>(q.data()), DType::kFloat32, 4 * size},
                    .mask = {reinterpret_cast<const std::byte*>(mask.data()), DType::kUInt8},
                    .slopes = nullptr,
                    .queries = {0, kQueries},
                    .stripes = {0, kStripes}},
                   states);
      for (int64_t query = 0; query < kQueries; ++query) {
        std::vector<double> scores(kCount - kQueries + query + 1);
        for (int64_t i = 0; i < std::ssize(scores); ++i)
          scores[i] = mask[i] != 0 ? 30 * std::tanh(0.2 * dot(&q[query * size], &kv[i * size], size) / 30) : -kInfinity;
        const Attended exact = attend_exactly(scores, 0, size, [&](int64_t i) { return &kv[(i + 1) * size]; });
        table.attention->normalize(states.values(query), states.width(), states.total(query), 0);
        for (int64_t i = 0; i < size; ++i)
          ASSERT_NEAR(states.values(query)[i], exact.values[i], type == KvType::kF32 ? 5e-6 : 1e-3) << name_of(type);
      }
    }
  }
}

}  // namespace
}  // namespace symfuse::test
