// The fused matmuls beside the same steps in sequence from oneDNN or OpenBLAS and Open MPI.

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <array>
#include <bit>

#include <cblas.h>

#include "mpi_job.h"
#include "onednn.h"
#include "peak.h"

namespace bench {
namespace {

using symfuse::BFloat16;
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

/// To the nearest, without regard for NaN.
void narrow(BFloat16* out, const float* in, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = std::bit_cast<std::uint32_t>(in[i]);
    reinterpret_cast<std::uint16_t*>(out)[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

enum class Kind { kReduceScatter, kAllReduce, kAllGather };

/// Each PE multiplies [m, k] by [k, n]. In an all-gather it starts with its share of the m rows.
class Problem {
 public:
  Problem(const Team& world, DType type, int m, int k, int n)
      : world_(world),
        type_(type),
        m_(m),
        k_(k),
        n_(n),
        a_(Buffer::random(type, int64_t{m} * k, world.pe())),
        b_(Buffer::random(type, int64_t{k} * n, world.pe() + 1000)),
        out_(int64_t{2} * m * n),
        wide_a_(int64_t{4} * m * k),
        wide_b_(int64_t{4} * k * n),
        product_(int64_t{4} * m * n),
        sums_(int64_t{4} * m * n) {}

  DType type() const { return type_; }
  std::string name(Kind kind) const {
    const std::array operators = {"matmul_reduce_scatter", "matmul_all_reduce", "all_gather_matmul"};
    return operators[static_cast<int>(kind)] + (", " + std::string(name_of(type_))) + ", " + shape();
  }
  std::string shape() const { return std::to_string(m_) + " x " + std::to_string(k_) + " x " + std::to_string(n_); }

  /// B is passed as it is, and so is packed in every call, as the peers' is.
  Contender ours(Kind kind, const Team& team, const std::string& name = "symfuse") const {
    return {name, [=, this] {
              const int64_t mine = scattered_rows(team, m_).count;
              const symfuse::ConstTensorView a(a_.data(), type_, {kind == Kind::kAllGather ? mine : m_, k_});
              const symfuse::ConstTensorView b(b_.data(), type_, {k_, n_});
              const symfuse::TensorView out(out_.data(), type_, {kind == Kind::kReduceScatter ? mine : m_, n_});
              if (kind == Kind::kReduceScatter) matmul_reduce_scatter(team, out, a, b);
              if (kind == Kind::kAllReduce) matmul_all_reduce(team, out, a, b);
              if (kind == Kind::kAllGather) all_gather_matmul(team, out, a, b);
              return work();
            }};
  }

  /// oneDNN multiplies bf16 as it is, and after an all-gather writes the output itself. fp16 is widened first.
  Peers in_sequence(Kind kind) const {
    const auto with = [&](const std::string& library, const std::function<void()>& multiply) {
      return Contender{library + " and Open MPI", [=, this] { return run_in_sequence(kind, multiply); }};
    };
    const symfuse::TensorView product(product_.data<float>(), {m_, n_});
    if (type_ == DType::kBFloat16) {
      const symfuse::TensorView c =
          kind == Kind::kAllGather ? symfuse::TensorView(out_.data(), type_, {m_, n_}) : product;
      return {with("oneDNN", onednn_matmul(c, {a_.data(), type_, {m_, k_}}, {b_.data(), type_, {k_, n_}}))};
    }
    float* const a = wide_a_.data<float>();
    float* const b = wide_b_.data<float>();
    float* const c = product_.data<float>();
    return {with("oneDNN", onednn_matmul(product, {a, {m_, k_}}, {b, {k_, n_}})),
            with("oneDNN's sgemm", [=, this] { onednn_sgemm(c, a, b, m_, k_, n_); }), with("OpenBLAS", [=, this] {
              cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, m_, n_, k_, 1, a, k_, b, n_, 0, c, n_);
            })};
  }

 private:
  double work() const { return 2e-9 * m_ * k_ * n_ * world_.size(); }

  double run_in_sequence(Kind kind, const std::function<void()>& multiply) const {
    const int share = m_ / world_.size();
    float* const product = product_.data<float>();
    float* const sums = sums_.data<float>();
    if (kind == Kind::kAllGather)
      MPI_Allgather(MPI_IN_PLACE, 0, MPI_SHORT, a_.data(), share * k_, MPI_SHORT, MPI_COMM_WORLD);
    if (type_ == DType::kFloat16) {
      widen(wide_a_.data<float>(), a_.data<Float16>(), int64_t{m_} * k_);
      widen(wide_b_.data<float>(), b_.data<Float16>(), int64_t{k_} * n_);
    }
    multiply();
    if (kind == Kind::kReduceScatter)
      MPI_Reduce_scatter(product, sums, std::vector(world_.size(), share * n_).data(), MPI_FLOAT, MPI_SUM,
                         MPI_COMM_WORLD);
    if (kind == Kind::kAllReduce) MPI_Allreduce(product, sums, m_ * n_, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    const int64_t count = int64_t{kind == Kind::kReduceScatter ? share : m_} * n_;
    if (type_ == DType::kFloat16) narrow(out_.data<Float16>(), kind == Kind::kAllGather ? product : sums, count);
    if (type_ == DType::kBFloat16 && kind != Kind::kAllGather) narrow(out_.data<BFloat16>(), sums, count);
    return work();
  }

  Team world_;
  DType type_;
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

/// Several calls in a row leave the caches as a contender itself does.
void compare(const Team& world, const Problem& problem, Kind kind, int calls) {
  const auto in_a_row = [&](Peers peers) {
    for (Contender& peer : peers) {
      peer.run = [calls, once = peer.run] {
        double work = 0;
        for (int call = 0; call < calls; ++call) work += once();
        return work;
      };
    }
    return peers;
  };
  const Team alone = *world.split(world.pe());
  measure(world, {problem.name(kind),
                  "GFLOP/s",
                  in_a_row({problem.ours(kind, world)}).front(),
                  {in_a_row(problem.in_sequence(kind)),
                   in_a_row({problem.ours(Kind::kReduceScatter, alone, "our local GEMM alone")}),
                   peak_rate(world, problem.type())},
                  true});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return run_under_mpi([&](const Team& world) {
    configure_onednn(world);
    openblas_set_num_threads(world.threads());
    for (const DType type : {DType::kFloat16, DType::kBFloat16}) {
      const std::string group(name_of(type));
      if (type == DType::kBFloat16 && !has_bf16_products(world)) continue;
      for (const Kind kind : {Kind::kReduceScatter, Kind::kAllReduce, Kind::kAllGather}) {
        if (wanted(argc, argv, group + "-small")) compare(world, Problem(world, type, 64, 256, 2048), kind, 20);
        if (wanted(argc, argv, group + "-medium")) compare(world, Problem(world, type, 1792, 768, 1280), kind, 2);
      }
      if (wanted(argc, argv, group + "-large"))
        compare(world, Problem(world, type, 5416, 6144, 1408), Kind::kReduceScatter, 1);
    }
    if (!wanted(argc, argv, "odd")) return;
    const Problem even(world, DType::kFloat16, 1792, 768, 1280);
    const Problem odd(world, DType::kFloat16, 1793, 769, 1281);
    measure(world, {odd.name(Kind::kReduceScatter),
                    "GFLOP/s",
                    odd.ours(Kind::kReduceScatter, world),
                    {{even.ours(Kind::kReduceScatter, world, "symfuse at " + even.shape())}}});
  });
}
