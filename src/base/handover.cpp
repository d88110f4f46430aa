#include "base/handover.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <cstdint>

namespace symfuse::detail {
namespace {

// ThreadSanitizer would not see streaming stores.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define SYMFUSE_TAKES_LINES

/// `out` is aligned to a line, and `bytes` are whole lines. Without `next`, each is handed back.
[[gnu::target("avx2")]] void take_lines(std::byte* out, std::byte* buffer, int64_t bytes, const std::byte* next,
                                        Stores stores) {
  for (int64_t line = 0; line < bytes; line += kCacheLine) {
    auto* const to = reinterpret_cast<__m256i*>(out + line);
    auto* const place = reinterpret_cast<__m256i*>(buffer + line);
    for (int half = 0; half < 2; ++half) {
      const __m256i taken = _mm256_loadu_si256(place + half);
      stores == Stores::kStreaming ? _mm256_stream_si256(to + half, taken) : _mm256_store_si256(to + half, taken);
    }
    if (next == nullptr) buffer[line] = std::byte{0};
    for (int half = 0; next != nullptr && half < 2; ++half)
      _mm256_storeu_si256(place + half, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(next + line) + half));
  }
  if (stores == Stores::kStreaming) _mm_sfence();
}
#endif

/// `take_and_refill`, where `next` is as long as what is taken, or null.
void take(std::byte* out, std::byte* buffer, int64_t bytes, const std::byte* next, Stores stores) {
  const auto in_two_passes = [&](int64_t first, int64_t count) {
    copy_bytes(out + first, buffer + first, count, stores);
    next != nullptr ? copy_bytes(buffer + first, next + first, count, Stores::kCached)
                    : hand_back(buffer + first, count);
  };
#ifdef SYMFUSE_TAKES_LINES
  if (bytes >= 4 * kCacheLine && (next != nullptr || stores_to_read_lines_are_slow()) &&
      __builtin_cpu_supports("avx2")) {
    const auto head = static_cast<int64_t>(-reinterpret_cast<std::uintptr_t>(out) % kCacheLine);
    const int64_t lines = (bytes - head) / kCacheLine * kCacheLine;
    in_two_passes(0, head);
    take_lines(out + head, buffer + head, lines, next != nullptr ? next + head : nullptr, stores);
    return in_two_passes(head + lines, bytes - head - lines);
  }
#endif
  in_two_passes(0, bytes);
}

}  // namespace

bool stores_to_read_lines_are_slow() {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  return true;  // So that tests notice a buffer that is handed back too early, on any processor.
#elif defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void hand_back(std::byte* data, int64_t bytes) {
  if (!stores_to_read_lines_are_slow()) return;
  for (int64_t i = 0; i < bytes; i += kCacheLine) data[i] = std::byte{0};
}

void take_and_refill(std::byte* out, std::byte* buffer, int64_t bytes, std::span<const std::byte> next, Stores stores) {
  const int64_t both = std::min(bytes, std::ssize(next));
  if (both > 0) take(out, buffer, both, next.data(), stores);
  if (bytes > both) take(out + both, buffer + both, bytes - both, nullptr, stores);
  copy_bytes(buffer + both, next.data() + both, std::ssize(next) - both, Stores::kCached);
}

void copy_for_readers(std::byte* dest, const std::byte* source, int64_t bytes) {
  copy_bytes(dest, source, bytes, stores_to_read_lines_are_slow() ? Stores::kStreaming : Stores::kCached);
}

}  // namespace symfuse::detail
