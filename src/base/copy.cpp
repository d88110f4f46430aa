#include "base/copy.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <cstdint>
#include <cstring>

namespace symfuse::detail {

// Arm cores notice a stream of stores by themselves, and ThreadSanitizer would not see these.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define SYMFUSE_COPIES_LINES
namespace {

[[gnu::target("avx2"), gnu::always_inline]] inline void stream_two_lines(std::byte* dest, const std::byte* source) {
  __builtin_prefetch(source + 8 * kCacheLine);
  __builtin_prefetch(source + 9 * kCacheLine);
  __m256i values[4];
  for (int i = 0; i < 4; ++i) values[i] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source) + i);
  for (int i = 0; i < 4; ++i) _mm256_stream_si256(reinterpret_cast<__m256i*>(dest) + i, values[i]);
}

/// Copies the two halves side by side, which keeps more misses in flight.
[[gnu::target("avx2")]] void stream_lines(std::byte* dest, const std::byte* source, int64_t bytes) {
  const int64_t half = bytes / 2;
  for (int64_t i = 0; i < half; i += 2 * kCacheLine) {
    stream_two_lines(dest + i, source + i);
    stream_two_lines(dest + half + i, source + half + i);
  }
  _mm_sfence();
}

/// On AMD's processors glibc copies backwards if both sides have the same place in a page, which large arrays do. From
/// another core's cache that takes up to half as long again.
[[gnu::target("avx2")]] void copy_lines_forwards(std::byte* dest, const std::byte* source, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += kCacheLine) {
    const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + line));
    const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + line) + 1);
    _mm256_store_si256(reinterpret_cast<__m256i*>(dest + line), low);
    _mm256_store_si256(reinterpret_cast<__m256i*>(dest + line) + 1, high);
  }
}

/// Leaves `copy_lines` an aligned destination, and a multiple of four lines.
void copy_with(auto copy_lines, std::byte* dest, const std::byte* source, int64_t bytes) {
  const auto head = static_cast<int64_t>(-reinterpret_cast<std::uintptr_t>(dest) % kCacheLine);
  const int64_t body = (bytes - head) / (4 * kCacheLine) * (4 * kCacheLine);
  std::memcpy(dest, source, head);
  copy_lines(dest + head, source + head, body);
  std::memcpy(dest + head + body, source + head + body, bytes - head - body);
}

bool can_copy_lines(const std::byte* dest, const std::byte* source, int64_t bytes) {
  const auto to = reinterpret_cast<std::uintptr_t>(dest);
  const auto from = reinterpret_cast<std::uintptr_t>(source);
  return bytes >= 4 * kKiB && (to >= from + bytes || from >= to + bytes) && __builtin_cpu_supports("avx2");
}

}  // namespace
#endif

void copy_bytes(std::byte* dest, const std::byte* source, int64_t bytes, [[maybe_unused]] Stores stores) {
  if (bytes == 0 || dest == source) return;
  // One store, where memmove makes two: the reader of a flag may have reset it before the second.
  if (bytes == 2) return void(std::memmove(dest, source, 2));
  if (bytes == 4) return void(std::memmove(dest, source, 4));
  if (bytes == 8) return void(std::memmove(dest, source, 8));
#ifdef SYMFUSE_COPIES_LINES
  if (can_copy_lines(dest, source, bytes)) {
    if (stores == Stores::kStreaming) return copy_with(stream_lines, dest, source, bytes);
    if (__builtin_cpu_is("amd")) return copy_with(copy_lines_forwards, dest, source, bytes);
  }
#endif
  std::memmove(dest, source, bytes);
}

}  // namespace symfuse::detail
