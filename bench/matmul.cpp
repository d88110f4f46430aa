// The fused matmuls, in fp16, beside the same steps in sequence from oneDNN or OpenBLAS and Open MPI.

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <cblas.h>

#include "mpi_job.h"
#include "onednn.h"

namespace bench {
namespace {

using symfuse::DType;
using symfuse::Float16;
using symfuse::Team;

// The peer's conversions, at the hardware's speed. Counts are multiples of 8.
#if defined(__x86_64__)
[[gnu::target("avx,f16c")]] void widen(float* out, const Float16* in, int64_t count) {
  for (int64_t i = 0; i < count; i += 8) {
    _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(in + i))));
  }
}
[[gnu::target("avx,f16c")]] void narrow(Float16* out, const float* in, int64_t count) {
  for (int64_t i = 0; i < count; i += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i), _mm256_cvtps_ph(_mm256_loadu_ps(in + i), 0));
  }
}
#else
void widen(float* out, const Float16* in, int64_t count) {
  std::copy_n(reinterpret_cast<const __fp16*>(in), count, out);
}
void narrow(Float16* out, const float* in, int64_t count) { std::copy_n(in, count, reinterpret_cast<__fp16*>(out)); }
#endif

enum class Kind { kReduceScatter, kAllReduce, kAllGather };

/// Each PE multiplies [m, k] by [k, n]. In an all-gather it starts with its share of the m rows.
class Problem {
 public:
  Problem(const Team& world, int m, int k, int n)
      : world_(world),
        m_(m),
        k_(k),
        n_(n),
        a_(Buffer::random(DType::kFloat16, int64_t{m} * k, world.pe())),
        b_(Buffer::random(DType::kFloat16, int64_t{k} * n, world.pe() + 1000)),
        out_(int64_t{2} * m * n),
        wide_a_(int64_t{4} * m * k),
        wide_b_(int64_t{4} * k * n),
        product_(int64_t{4} * m * n),
        sums_(int64_t{4} * m * n) {}

  /// B is passed as it is, and so is packed in every call, as the peers' is.
  Contender ours(Kind kind, const Team& team, const std::string& name = "symfuse") const {
    return {name, [=, this] {
              const int64_t mine = scattered_rows(team, m_).count;
              const symfuse::ConstTensorView a(a_.data<Float16>(), {kind == Kind::kAllGather ? mine : m_, k_});
              const symfuse::ConstTensorView b(b_.data<Float16>(), {k_, n_});
              const symfuse::TensorView out(out_.data<Float16>(), {kind == Kind::kReduceScatter ? mine : m_, n_});
              if (kind == Kind::kReduceScatter) matmul_reduce_scatter(team, out, a, b);
              if (kind == Kind::kAllReduce) matmul_all_reduce(team, out, a, b);
              if (kind == Kind::kAllGather) all_gather_matmul(team, out, a, b);
              return work();
            }};
  }

  Peers in_sequence(Kind kind) const {
    return {{"oneDNN and Open MPI", [=, this] { return run_in_sequence(kind, false); }},
            {"OpenBLAS and Open MPI", [=, this] { return run_in_sequence(kind, true); }}};
  }

 private:
  double work() const { return 2e-9 * m_ * k_ * n_ * world_.size(); }

  double run_in_sequence(Kind kind, bool openblas) const {
    const int share = m_ / world_.size();
    float* const a = wide_a_.data<float>();
    float* const b = wide_b_.data<float>();
    float* const product = product_.data<float>();
    float* const sums = sums_.data<float>();
    if (kind == Kind::kAllGather)
      MPI_Allgather(MPI_IN_PLACE, 0, MPI_SHORT, a_.data(), share * k_, MPI_SHORT, MPI_COMM_WORLD);
    widen(a, a_.data<Float16>(), int64_t{m_} * k_);
    widen(b, b_.data<Float16>(), int64_t{k_} * n_);
    if (openblas) {
      cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, m_, n_, k_, 1, a, k_, b, n_, 0, product, n_);
    } else {
      onednn_sgemm(product, a, b, m_, k_, n_);
    }
    const std::vector<int> counts(world_.size(), share * n_);
    if (kind == Kind::kReduceScatter)
      MPI_Reduce_scatter(product, sums, counts.data(), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (kind == Kind::kAllReduce) MPI_Allreduce(product, sums, m_ * n_, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    narrow(out_.data<Float16>(), kind == Kind::kAllGather ? product : sums,
           int64_t{kind == Kind::kReduceScatter ? share : m_} * n_);
    return work();
  }

  Team world_;
  int m_;
  int k_;
  int n_;
  Buffer a_;
  Buffer b_;
  Buffer out_;
  Buffer wide_a_;
  Buffer wide_b_;
  Buffer product_;
  Buffer sums_;
};

void reduce_scatter(const Team& world, const Problem& problem, const std::string& shape) {
  const Team alone = *world.split(world.pe());
  measure(world, {"matmul_reduce_scatter, " + shape,
                  "GFLOP/s",
                  problem.ours(Kind::kReduceScatter, world),
                  {problem.in_sequence(Kind::kReduceScatter),
                   {problem.ours(Kind::kReduceScatter, alone, "our local GEMM alone")}}});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return run_under_mpi([&](const Team& world) {
    configure_onednn(world);
    openblas_set_num_threads(world.threads());
    const Problem first(world, 1792, 768, 1280);
    if (wanted(argc, argv, "first")) reduce_scatter(world, first, "1792 x 768 x 1280");
    if (wanted(argc, argv, "second")) reduce_scatter(world, Problem(world, 5416, 6144, 1408), "5416 x 6144 x 1408");
    if (wanted(argc, argv, "odd")) {
      const Problem odd(world, 1793, 769, 1281);
      measure(world, {"matmul_reduce_scatter, 1793 x 769 x 1281",
                      "GFLOP/s",
                      odd.ours(Kind::kReduceScatter, world),
                      {{first.ours(Kind::kReduceScatter, world, "symfuse at 1792 x 768 x 1280")}}});
    }
    if (!wanted(argc, argv, "others")) return;
    measure(world, {"matmul_all_reduce, 1792 x 768 x 1280",
                    "GFLOP/s",
                    first.ours(Kind::kAllReduce, world),
                    {first.in_sequence(Kind::kAllReduce)}});
    measure(world, {"all_gather_matmul, 1792 x 768 x 1280",
                    "GFLOP/s",
                    first.ours(Kind::kAllGather, world),
                    {first.in_sequence(Kind::kAllGather)}});
  });
}
