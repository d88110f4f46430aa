#include "collectives/pooled.h"

namespace symfuse::detail {
namespace {

/// Moving this much takes far longer than handing it over.
constexpr int64_t kBytesForAThread = 192 * kKiB;

}  // namespace

void share_out(const Collective& call, const Flow& flow, int64_t bytes, FunctionRef<void(Range)> body) {
  ThreadPool& pool = call.job().pool();
  if (!is_large(call, flow) || !pool.is_at_hand()) return body({0, bytes});
  pool.parallel_tiles(1, bytes, kBytesForAThread / call.size(),
                      [&](Range /*rows*/, Range share, std::byte* /*scratch*/) { body(share); });
}

void consume_on_pool(const Collective& call, const Flow& flow, Consume consume, int64_t offset, int64_t bytes,
                     PartFrom parts) {
  share_out(call, flow, bytes, [&](Range share) {
    const Traced traced(call.tracer(), Activity::kTransfer, "read peers");
    consume(offset + share.first, [&](int source) {
      const std::span whole = parts(source);
      return bytes_of(whole.data(), Range{0, std::ssize(whole)}.part(share.first, share.count));
    });
  });
}

void copy_on_pool(const Collective& call, std::byte* dest, const std::byte* source, int64_t bytes, Stores stores) {
  ThreadPool& pool = call.job().pool();
  if (bytes < 2 * kBytesForAThread || !pool.is_at_hand()) return copy_bytes(dest, source, bytes, stores);
  pool.parallel_tiles(1, bytes, kBytesForAThread, [&](Range /*rows*/, Range part, std::byte* /*scratch*/) {
    copy_bytes(dest + part.first, source + part.first, part.count, stores);
  });
}

}  // namespace symfuse::detail
