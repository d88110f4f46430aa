#include "runtime/heap.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "runtime/collective.h"

namespace symfuse::detail {

std::optional<int64_t> Heap::Arena::take(int64_t bytes) {
  const auto hole = std::find_if(holes.begin(), holes.end(), [&](const auto& entry) { return entry.second >= bytes; });
  if (hole == holes.end()) return std::nullopt;
  const auto [offset, length] = *hole;
  holes.erase(hole);
  if (length > bytes) holes.emplace(offset + bytes, length - bytes);
  return offset;
}

void Heap::Arena::give_back(Range range) {
  auto next = holes.lower_bound(range.first);
  if (next != holes.end() && next->first == range.end()) {
    range.count += next->second;
    next = holes.erase(next);
  }
  if (next != holes.begin() && std::prev(next)->first + std::prev(next)->second == range.first) {
    std::prev(next)->second += range.count;
  } else {
    holes.emplace(range.first, range.count);
  }
}

Heap::Block Heap::allocate(Collective& call, int64_t bytes) {
  reclaim(call);
  const int64_t padded = round_up(std::max<int64_t>(bytes, 1), kCacheLine);
  // An empty segment goes back to the system, unless it is about the size that a new one would have.
  arenas_.remove_if([&](const Arena& arena) {
    return arena.unused() && (arena.segment->size() < padded || arena.segment->size() / 2 > std::max(padded, kMiB));
  });

  Entry entry{nullptr, {0, padded}};
  for (Arena& arena : arenas_) {
    const std::optional<int64_t> offset = arena.take(padded);
    if (!offset) continue;
    entry = {&arena, {*offset, padded}};
    std::memset(arena.segment->local() + *offset, 0, padded);
    call.barrier();  // Or a quick peer's put could land before the zeros.
    break;
  }
  if (entry.arena == nullptr) {
    entry.arena = &grow(call, padded);
    entry.arena->take(padded);
  }
  entries_.emplace(next_id_, entry);
  return {next_id_++, {entry.arena->segment.get(), entry.range.first}};
}

Heap::Location Heap::locate(std::span<const std::byte> bytes) const {
  int64_t index = 0;
  for (const Arena& arena : arenas_) {
    if (bytes.empty()) return {index, 0};
    const std::uintptr_t offset =
        reinterpret_cast<std::uintptr_t>(bytes.data()) - reinterpret_cast<std::uintptr_t>(arena.segment->local());
    const auto size = static_cast<std::uintptr_t>(arena.segment->size());
    if (offset < size && bytes.size() <= size - offset) return {index, static_cast<int64_t>(offset)};
    ++index;
  }
  return {};
}

Address Heap::address_of(Location location) const {
  return {std::next(arenas_.begin(), location.arena)->segment.get(), location.offset};
}

void Heap::drop(std::uint64_t id) {
  const std::lock_guard lock(dropped_mutex_);
  dropped_.push_back(id);
}

void Heap::reclaim(Collective& call) {
  std::vector<std::uint64_t> mine;
  {
    const std::lock_guard lock(dropped_mutex_);
    mine = dropped_;
  }
  call.group().job().quiet();  // Transfers to a dropped block must land before it is used again.
  const std::vector<std::size_t> counts = call.all_gather(mine.size());
  if (*std::min_element(counts.begin(), counts.end()) == 0) return;

  constexpr std::uint64_t kPadding = ~std::uint64_t{0};
  mine.resize(*std::max_element(counts.begin(), counts.end()), kPadding);
  std::vector<std::uint64_t> all(mine.size() * counts.size());
  call.all_gather_bytes(std::as_writable_bytes(std::span(all)), std::as_bytes(std::span(mine)));
  std::map<std::uint64_t, std::size_t> votes;
  for (const std::uint64_t id : all) {
    if (id == kPadding || ++votes[id] < counts.size()) continue;
    const Entry entry = entries_.extract(id).mapped();
    entry.arena->give_back(entry.range);
  }
  const std::lock_guard lock(dropped_mutex_);
  std::erase_if(dropped_, [&](std::uint64_t id) { return !entries_.contains(id); });
}

Heap::Arena& Heap::grow(Collective& call, int64_t bytes) {
  // Small arrays share segments that grow with the heap, so there are few segments and little waste.
  int64_t total = 0;
  for (const Arena& arena : arenas_) total += arena.segment->size();
  const int64_t usual = std::clamp(total / 4, kMiB, 64 * kMiB);
  std::unique_ptr<Segment> segment = call.make_segment(std::max(bytes, usual), "a symmetric array");
  const int64_t size = segment->size();
  return arenas_.emplace_back(Arena{std::move(segment), {{0, size}}});
}

}  // namespace symfuse::detail
