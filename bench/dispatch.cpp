// Dispatch and combine beside the usual way with Open MPI: sort the rows, exchange them twice, and add them up.

#include <algorithm>
#include <numeric>
#include <random>

#include "mpi_job.h"

namespace bench {
namespace {

constexpr int kExperts = 128;
constexpr int64_t kHidden = 2048;
constexpr int64_t kSlots = 8;

struct Batch {
  Batch(int tokens, int seed) : tokens(tokens), x(Buffer::random(symfuse::DType::kFloat32, tokens * kHidden, seed)) {
    std::mt19937 random(seed);
    std::vector<int> experts(kExperts);
    std::iota(experts.begin(), experts.end(), 0);
    for (int token = 0; token < tokens; ++token)
      std::sample(experts.begin(), experts.end(), &ids[token * kSlots], kSlots, random);
  }

  int tokens;
  int rows = tokens * int{kSlots};
  Buffer x;
  Buffer out{tokens * kHidden * 4};
  std::vector<int> ids = std::vector<int>(rows);
  std::vector<float> weights = std::vector<float>(rows, 0.125F);
};

/// It leaves the received rows grouped by source, and so saves itself the regrouping by expert that ours does.
void with_mpi(const Batch& batch, int pes, float* sorted, float* received) {
  std::vector<int> order(batch.rows);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return batch.ids[a] < batch.ids[b]; });
  std::vector<int> row_of(batch.rows);
  std::vector<int> sent(pes);
  for (int row = 0; row < batch.rows; ++row) {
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
  for (int slot = 0; slot < batch.rows; ++slot) {
    float* const out = batch.out.data<float>() + slot / kSlots * kHidden;
    const float* const row = sorted + row_of[slot] * kHidden;
    const float weight = batch.weights[slot];
    if (slot % kSlots == 0) std::fill_n(out, kHidden, 0);
    for (int i = 0; i < kHidden; ++i) out[i] += weight * row[i];
  }
}

void compare(const symfuse::Team& world, int tokens, int calls) {
  const Batch batch(tokens, world.pe());
  const Buffer sorted(batch.rows * kHidden * 4);
  const Buffer received(batch.rows * kHidden * 4 * world.size());
  symfuse::Dispatcher dispatcher(world, {kExperts, kHidden, symfuse::DType::kFloat32});
  const auto ours = [&] {
    const symfuse::Dispatched rows = dispatcher.dispatch({batch.x.data<float>(), {batch.tokens, kHidden}},
                                                         {batch.ids.data(), {batch.tokens, kSlots}});
    dispatcher.combine({batch.out.data<float>(), {batch.tokens, kHidden}}, rows.tokens,
                       {batch.weights.data(), {batch.tokens, kSlots}});
  };
  const auto theirs = [&] { with_mpi(batch, world.size(), sorted.data<float>(), received.data<float>()); };
  measure(world, {"dispatch and combine, " + std::to_string(tokens) + " tokens per PE, fp32",
                  "us",
                  repeated("symfuse", calls, ours),
                  {{repeated("Open MPI", calls, theirs)}},
                  true});
}

}  // namespace
}  // namespace bench

int main() {
  return bench::run_under_mpi([](const symfuse::Team& world) {
    bench::compare(world, 16, 40);
    bench::compare(world, 256, 3);
  });
}
