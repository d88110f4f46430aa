#include "bandwidth.h"

#include <cstring>

#if defined(__x86_64__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

namespace bench {
namespace {

constexpr int64_t kBytes = int64_t{1} << 30;
constexpr int64_t kPiece = int64_t{1} << 20;

/// Reads a piece as `streams` sequences side by side, prefetching `ahead` bytes on if that is not zero.
WIDEST_VECTORS std::uint64_t read_piece(const std::byte* piece, int64_t streams, int64_t ahead) {
  using Words = std::uint64_t __attribute__((vector_size(32)));
  const int64_t length = kPiece / streams;
  Words sum{};
  for (int64_t offset = 0; offset < length; offset += 64) {
    for (const std::byte* line = piece + offset; line < piece + kPiece; line += length) {
      if (ahead != 0) __builtin_prefetch(line + ahead, 0, 2);
      sum ^= reinterpret_cast<const Words*>(line)[0] ^ reinterpret_cast<const Words*>(line)[1];
    }
  }
  return sum[0] ^ sum[1] ^ sum[2] ^ sum[3];
}

}  // namespace

Peers streaming_reads(const symfuse::Team& world, int64_t bytes, double work) {
  static const Buffer memory(kBytes);
  static int64_t next = 0;
  Peers ways;
  for (const int64_t streams : {1, 2, 4, 8}) {
    for (const int64_t ahead : {0, 512}) {
      const auto read = [=, threads = world.threads()] {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
        for (int64_t offset = next; offset < next + bytes; offset += kPiece) {
          const std::uint64_t sum = read_piece(memory.data() + offset % kBytes, streams, ahead);
          asm volatile("" ::"r"(sum));
        }
        next += bytes / kPiece * kPiece;
        return work;
      };
      ways.push_back({"streaming read", read});
    }
  }
  return ways;
}

}  // namespace bench
