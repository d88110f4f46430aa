#include "peak.h"

namespace bench {

#if defined(__x86_64__)
namespace {

constexpr int64_t kTurns = 500000;

// Twelve independent sums in each turn cover the latency of either instruction.
#define BENCH_TWELVE_TIMES(instruction)                                                    \
  for (int64_t turn = 0; turn < kTurns; ++turn)                                            \
  asm volatile(".irp sum, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11\n" instruction "\n.endr" :: \
                   : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11")

/// Returns the operations that it did.
[[gnu::noinline, gnu::target("avx")]] int64_t multiply_zeros(bool is_wide, bool in_pairs) {
  __builtin_ia32_vzeroall();
  if (!is_wide) {
    BENCH_TWELVE_TIMES("vfmadd231ps %%ymm14, %%ymm15, %%ymm\\sum");
  } else if (in_pairs) {
    BENCH_TWELVE_TIMES("vdpbf16ps %%zmm14, %%zmm15, %%zmm\\sum");
  } else {
    BENCH_TWELVE_TIMES("vfmadd231ps %%zmm14, %%zmm15, %%zmm\\sum");
  }
  __builtin_ia32_vzeroupper();
  return kTurns * 12 * (!is_wide ? 16 : in_pairs ? 64 : 32);
}

}  // namespace
#endif

Peers peak_rate([[maybe_unused]] const symfuse::Team& world, [[maybe_unused]] symfuse::DType type) {
#if defined(__x86_64__)
  if (world.isa().starts_with("avx")) {
    const bool in_pairs = type == symfuse::DType::kBFloat16 && world.isa() == "avx512bf16";
    const auto run = [=] {
      int64_t operations = 0;
#pragma omp parallel num_threads(world.threads()) reduction(+ : operations)
      operations += multiply_zeros(world.isa().starts_with("avx512"), in_pairs);
      return 1e-9 * static_cast<double>(operations * world.size());
    };
    return {{"the cores' peak", run}};
  }
#endif
  return {};
}

}  // namespace bench
