// The top-k kernels without the runtime, so that they can also be tested for another architecture.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "base/pages.h"
#include "base/tensors.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/topk/selector.h"

namespace symfuse::detail {
namespace {

std::vector<int32_t> stable_ranking(const void* data, DType type, int count, bool largest) {
  const auto below = [&](int32_t i, int32_t j) {
    const float a = load_float(data, type, i);
    const float b = load_float(data, type, j);
    return !std::isnan(a) && (std::isnan(b) || a < b);
  };
  std::vector<int32_t> positions(count);
  std::iota(positions.begin(), positions.end(), 0);
  std::stable_sort(positions.begin(), positions.end(),
                   [&](int32_t i, int32_t j) { return largest ? below(j, i) : below(i, j); });
  return positions;
}

TEST(TopkKernels, SelectAsAStableSortDoes) {
  constexpr int kMostValues = 3000;
  const Pages scratch(Selector::scratch_bytes(kMostValues), "scratch");
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const auto type = static_cast<DType>(trial % 3);
    const bool largest = trial % 2 == 0;
    const int count = 1 + static_cast<int>(random() % kMostValues >> random() % 8);
    const int k = 1 + static_cast<int>(random() % count >> random() % 6);
    // Random bits under a mask: sparse masks give ties, and values that differ only in their last bits.
    const std::uint32_t mask = trial % 5 == 0 ? ~0U : random() & (trial % 5 == 1 ? 0xc000c00f : ~0U);
    std::vector<std::byte> values(count * size_of(type));
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<std::byte>(random() & mask >> i % 4 * 8);
    std::vector<int32_t> expected = stable_ranking(values.data(), type, count, largest);
    expected.resize(k);
    for (const KernelTable* table : runnable_kernels()) {
      Selector selector(*table, count, scratch.data());
      selector.load(values.data(), type, count, 1, largest);
      ASSERT_TRUE(std::ranges::equal(selector.best(k), expected)) << table->isa << ", trial " << trial;
    }
  }
}

TEST(TopkKernels, ScoresAreAccurateOverTheWholeRange) {
  std::vector<float> logits(1001);
  for (int i = 0; i < std::ssize(logits); ++i) logits[i] = static_cast<float>(-i) / 16;  // Down to -62.5.
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit);
  for (const KernelTable* table : runnable_kernels()) {
    std::vector<float> softmax = logits;
    std::vector<float> sigmoid = logits;
    topk_kernels(*table, std::ssize(logits)).softmax(softmax.data(), std::ssize(logits));
    topk_kernels(*table, std::ssize(logits)).sigmoid(sigmoid.data(), std::ssize(logits));
    for (int i = 0; i < std::ssize(logits); ++i) {
      // In roundings of 2^-24: two for exp and one each for the other steps, and the sum's own for softmax.
      const double power = std::exp(double{logits[i]});
      ASSERT_NEAR(sigmoid[i] / (power / (1 + power)), 1, 4 * 0x1p-24) << table->isa << ", " << logits[i];
      ASSERT_NEAR(softmax[i] / (power / sum), 1, 16 * 0x1p-24) << table->isa << ", " << logits[i];
    }
  }
}

TEST(TopkKernels, ScoresHaveTheSameBitsOnEveryInstructionSet) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, 3);
  for (int count = 1; count <= 300; ++count) {
    std::vector<float> logits(count);
    for (float& logit : logits) logit = normal(random);
    for (const auto function : {&TopkKernels::softmax, &TopkKernels::sigmoid}) {
      std::vector<float> expected = logits;
      (kPortableTopkKernels.*function)(expected.data(), count);
      for (const KernelTable* table : runnable_kernels()) {
        std::vector<float> scores = logits;
        (topk_kernels(*table, count).*function)(scores.data(), count);
        ASSERT_EQ(scores, expected) << table->isa << ", " << count << " scores";
      }
    }
  }
}

}  // namespace
}  // namespace symfuse::detail
