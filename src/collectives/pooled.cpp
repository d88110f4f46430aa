#include "collectives/pooled.h"

#include <algorithm>
#include <array>

namespace symfuse::detail {
namespace {

/// Moving this much takes far longer than handing it over. Twice this is more than one thread stages in a round.
constexpr int64_t kBytesForAThread = 192 * kKiB;

}  // namespace

void consume_on_pool(const Collective& call, const Flow& flow, Consume consume, int64_t offset,
                     std::span<const std::span<const std::byte>> parts) {
  ThreadPool& pool = call.job().pool();
  if (!is_large(call, flow) || !pool.is_at_hand()) return consume(offset, parts);
  Range all;
  int64_t sources = 0;
  for (const std::span<const std::byte> part : parts) {
    all.count = std::max(all.count, std::ssize(part));
    sources += part.empty() ? 0 : 1;
  }
  if (sources == 0) return;
  pool.parallel_tiles(1, all.count, kBytesForAThread / sources,
                      [&](Range /*rows*/, Range bytes, std::byte* /*scratch*/) {
                        const Traced traced(call.tracer(), Activity::kTransfer, "read peers");
                        std::array<std::span<const std::byte>, kMaxPes> pieces;
                        for (std::size_t i = 0; i < parts.size(); ++i) {
                          const Range piece = Range{0, std::ssize(parts[i])}.part(bytes.first, bytes.count);
                          pieces[i] = parts[i].subspan(piece.first, piece.count);
                        }
                        consume(offset + bytes.first, std::span(pieces).first(parts.size()));
                      });
}

void copy_on_pool(const Collective& call, std::byte* dest, const std::byte* source, int64_t bytes, int64_t total) {
  ThreadPool& pool = call.job().pool();
  if (bytes < 2 * kBytesForAThread || !pool.is_at_hand()) return copy_bytes(dest, source, bytes, total);
  pool.parallel_tiles(1, bytes, kBytesForAThread, [&](Range /*rows*/, Range part, std::byte* /*scratch*/) {
    copy_bytes(dest + part.first, source + part.first, part.count, total);
  });
}

}  // namespace symfuse::detail
