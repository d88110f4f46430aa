// A fused operator written with OpenSHMEM: y = W x, where each PE has some of W's columns and ends up with some of y.
// A PE sends each block of partial sums, with a signal, as soon as it has computed it. The same job then runs the
// library's own operator to check the result.
//
//     symfuse run -n 4 ./fused_matvec

#include <shmem.h>

#include <cstdint>
#include <cstdio>
#include <numeric>
#include <vector>

#include <symfuse/openshmem.h>
#include <symfuse/symfuse.h>

constexpr int kRows = 64;       // Of y, on each PE.
constexpr long kColumns = 256;  // Of W, on each PE.

// Symmetric, like all globals: a slot and a signal for each sender.
float inbox[symfuse::kMaxPes][kRows];
std::uint64_t arrived[symfuse::kMaxPes];

std::vector<float> matvec_reduce_scatter(const std::vector<float>& w, const std::vector<float>& x) {
  const int me = shmem_my_pe();
  const int pes = shmem_n_pes();
  for (int step = 1; step <= pes; ++step) {  // Its own block comes last, while the others are on their way.
    const int owner = (me + step) % pes;
    float block[kRows];
    for (int row = 0; row < kRows; ++row) {
      block[row] = std::inner_product(x.begin(), x.end(), &w[(owner * kRows + row) * kColumns], 0.0F);
    }
    shmem_put_signal(inbox[me], block, kRows, &arrived[me], 1, SHMEM_SIGNAL_SET, owner);
  }
  std::vector<float> y(kRows);
  for (int sender = 0; sender < pes; ++sender) {
    shmem_signal_wait_until(&arrived[sender], SHMEM_CMP_EQ, 1);
    for (int row = 0; row < kRows; ++row) y[row] += inbox[sender][row];
  }
  return y;
}

int main() {
  shmem_init();
  const int me = shmem_my_pe();
  const int rows = kRows * shmem_n_pes();
  std::vector<float> w(std::size_t{kColumns} * rows);
  std::vector<float> x(kColumns);
  for (int i = 0; i < std::ssize(w); ++i) w[i] = static_cast<float>((i + me) % 7 - 3);  // Integers: sums are exact.
  for (int i = 0; i < kColumns; ++i) x[i] = static_cast<float>((i * me) % 5 + 1);

  const std::vector<float> y = matvec_reduce_scatter(w, x);

  std::vector<float> expected(kRows);
  symfuse::matmul_reduce_scatter(symfuse::team_of(SHMEM_TEAM_WORLD), {expected.data(), {kRows, 1}},
                                 {w.data(), {rows, kColumns}}, symfuse::ConstTensorView(x.data(), {kColumns, 1}));
  std::printf("PE %d: %s\n", me, y == expected ? "the results agree" : "the results differ");
  shmem_finalize();
  return y == expected ? 0 : 1;
}
