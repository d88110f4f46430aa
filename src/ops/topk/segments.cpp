#include "ops/topk/segments.h"

#include <algorithm>

namespace symfuse::detail {
namespace {

/// What is left of one list.
struct Cursor {
  int32_t key;
  int64_t first_column;
  const Segments::Entry* next;
  const Segments::Entry* end;

  bool operator<(const Cursor& other) const {
    return key != other.key ? key < other.key : first_column < other.first_column;
  }
};

/// Restores a heap with the least on top, after its top has changed.
void sink_top(Cursor* heap, int64_t size) {
  const Cursor top = heap[0];
  int64_t hole = 0;
  for (int64_t child = 1; child < size; hole = child, child = 2 * child + 1) {
    if (child + 1 < size && heap[child + 1] < heap[child]) ++child;
    if (top < heap[child]) break;
    heap[hole] = heap[child];
  }
  heap[hole] = top;
}

}  // namespace

Segments::Segments(int64_t cols, int64_t k, int64_t wanted)
    : cols_(cols), k_(k), count_(std::max(ceil_div(cols, kMaxKeys), wanted)), list_capacity_(std::min(k, longest())) {}

int64_t Segments::lists_bytes() const { return round_up(count_ * list_capacity_ * int64_t{sizeof(Entry)}, kCacheLine); }

std::span<Segments::Entry> Segments::list(std::byte* lists, int64_t segment) const {
  const auto length = static_cast<std::size_t>(std::min(k_, columns(segment).count));
  return {reinterpret_cast<Entry*>(lists) + segment * list_capacity_, length};
}

int64_t Segments::merge_bytes() const { return k_ * int64_t{sizeof(int64_t)} + count_ * int64_t{sizeof(Cursor)}; }

std::span<const int64_t> Segments::merge(std::byte* lists, std::byte* scratch) const {
  const std::span best(reinterpret_cast<int64_t*>(scratch), k_);
  auto* const heap = reinterpret_cast<Cursor*>(scratch + best.size_bytes());
  for (int64_t segment = 0; segment < count_; ++segment) {
    const std::span<const Entry> entries = list(lists, segment);
    heap[segment] = {entries[0].key, columns(segment).first, entries.data(), entries.data() + entries.size()};
  }
  std::sort(heap, heap + count_);  // A sorted array is a heap.
  for (int64_t& column : best) {
    Cursor& top = heap[0];
    column = top.first_column + top.next->position;
    top.key = ++top.next != top.end ? top.next->key : kLastKey;
    sink_top(heap, count_);
  }
  return best;
}

}  // namespace symfuse::detail
