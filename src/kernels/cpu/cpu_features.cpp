#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "base/errors.h"
#include "kernels/cpu/isa.h"

namespace symfuse::detail {

#if defined(__x86_64__)

namespace {

// Of arch_prctl, since Linux 5.16.
constexpr int kGetSupportedState = 0x1021;
constexpr int kRequestState = 0x1023;
constexpr int kTileData = 18;

struct Features {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit Features(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool has_amx() {
  constexpr unsigned kBf16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  std::uint64_t states = 0;
  return (Features(7).edx & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         ::syscall(SYS_arch_prctl, kGetSupportedState, &states) == 0 && (states >> kTileData & 1) != 0;
}

}  // namespace

std::vector<const KernelTable*> runnable_kernels() {
  std::vector<const KernelTable*> tables = {&kPortableKernels};
  // __builtin_cpu_supports also asks whether the operating system saves the registers. Clang's does not know F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2") ||
      (Features(1).ecx & bit_F16C) == 0) {
    return tables;
  }
  tables.push_back(&kAvx2Kernels);
  if ((Features(7, 1).eax & bit_AVXVNNI) != 0) tables.push_back(&avx_vnni_kernels());
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512vnni")) {
    return tables;
  }
  tables.push_back(&kAvx512Kernels);
  if (!__builtin_cpu_supports("avx512bf16")) return tables;
  tables.push_back(&avx512_bf16_kernels());
  if (has_amx()) tables.push_back(&amx_kernels());
  return tables;
}

/// The permission is for the whole process, and makes its signal frames larger, so it is asked for only when needed.
void enable_kernels(const KernelTable& table) {
  if (&table == &amx_kernels() && ::syscall(SYS_arch_prctl, kRequestState, kTileData) != 0)
    fail_system("get permission to use AMX");
}

#else

std::vector<const KernelTable*> runnable_kernels() {
  std::vector<const KernelTable*> tables = {&kPortableKernels};
#if defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) tables.push_back(&kNeonKernels);
#endif
  return tables;
}

void enable_kernels(const KernelTable& /*table*/) {}

#endif

}  // namespace symfuse::detail
