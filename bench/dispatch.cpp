// Dispatch and combine beside the usual way with Open MPI: sort the rows, exchange them twice, and add them up.

#include <algorithm>
#include <numeric>
#include <random>

#include "mpi_job.h"

namespace bench {
namespace {

constexpr int kExperts = 128;
constexpr int64_t kHidden = 2048;
constexpr int kTokens = 256;
constexpr int64_t kSlots = 8;
constexpr int kRows = kTokens * kSlots;

struct Batch {
  explicit Batch(int seed) : x(Buffer::random(symfuse::DType::kFloat32, kTokens * kHidden, seed)) {
    std::mt19937 random(seed);
    std::vector<int> experts(kExperts);
    std::iota(experts.begin(), experts.end(), 0);
    for (int token = 0; token < kTokens; ++token)
      std::sample(experts.begin(), experts.end(), &ids[token * kSlots], kSlots, random);
  }

  Buffer x;
  Buffer out{sizeof(float) * kTokens * kHidden};
  std::vector<int> ids = std::vector<int>(kRows);
  std::vector<float> weights = std::vector<float>(kRows, 0.125F);
};

/// It leaves the received rows grouped by source, and so saves itself the regrouping by expert that ours does.
void with_mpi(const Batch& batch, int pes, float* sorted, float* received) {
  std::vector<int> order(kRows);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return batch.ids[a] < batch.ids[b]; });
  std::vector<int> row_of(kRows);
  std::vector<int> sent(pes);
  for (int row = 0; row < kRows; ++row) {
    row_of[order[row]] = row;
    sent[batch.ids[order[row]] * pes / kExperts] += kHidden;
    std::copy_n(batch.x.data<float>() + order[row] / kSlots * kHidden, kHidden, sorted + row * kHidden);
  }
  std::vector<int> got(pes);
  std::vector<int> sent_at(pes);
  std::vector<int> got_at(pes);
  MPI_Alltoall(sent.data(), 1, MPI_INT, got.data(), 1, MPI_INT, MPI_COMM_WORLD);
  std::exclusive_scan(sent.begin(), sent.end(), sent_at.begin(), 0);
  std::exclusive_scan(got.begin(), got.end(), got_at.begin(), 0);
  MPI_Alltoallv(sorted, sent.data(), sent_at.data(), MPI_FLOAT, received, got.data(), got_at.data(), MPI_FLOAT,
                MPI_COMM_WORLD);
  MPI_Alltoallv(received, got.data(), got_at.data(), MPI_FLOAT, sorted, sent.data(), sent_at.data(), MPI_FLOAT,
                MPI_COMM_WORLD);
  for (int slot = 0; slot < kRows; ++slot) {
    float* const out = batch.out.data<float>() + slot / kSlots * kHidden;
    const float* const row = sorted + row_of[slot] * kHidden;
    const float weight = batch.weights[slot];
    if (slot % kSlots == 0) std::fill_n(out, kHidden, 0);
    for (int i = 0; i < kHidden; ++i) out[i] += weight * row[i];
  }
}

void compare(const symfuse::Team& world) {
  const Batch batch(world.pe());
  const Buffer sorted(sizeof(float) * kRows * kHidden);
  const Buffer received(sizeof(float) * kRows * kHidden * world.size());
  symfuse::Dispatcher dispatcher(world, {kExperts, kHidden, symfuse::DType::kFloat32});
  const auto ours = [&] {
    const symfuse::Dispatched rows =
        dispatcher.dispatch({batch.x.data<float>(), {kTokens, kHidden}}, {batch.ids.data(), {kTokens, kSlots}});
    dispatcher.combine({batch.out.data<float>(), {kTokens, kHidden}}, rows.tokens,
                       {batch.weights.data(), {kTokens, kSlots}});
    return 1;
  };
  const auto theirs = [&] {
    with_mpi(batch, world.size(), sorted.data<float>(), received.data<float>());
    return 1;
  };
  measure(
      world,
      {"dispatch and combine, 256 tokens per PE, fp32", "us", {"symfuse", ours}, {{Contender{"Open MPI", theirs}}}});
}

}  // namespace
}  // namespace bench

int main() { return bench::run_under_mpi(bench::compare); }
