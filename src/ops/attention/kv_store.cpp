#include "ops/attention/kv_store.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/resources.h"

namespace symfuse::detail {
namespace {

constexpr std::string_view kPurpose = "the KV cache";

}  // namespace

KvStore::KvStore(const HeadFormat& format, bool latent, const ShardMap& shards, int rank)
    : shards_(shards),
      rank_(rank),
      heads_(shards.heads_of(rank)),
      value_offset_(latent ? 0 : format.keys.bytes()),
      measures_offset_(round_up(format.keys.bytes() + (latent ? 0 : format.values.bytes()), sizeof(Measures))),
      slots_(heads_.count) {}

void KvStore::reserve(Indices rows, FunctionRef<int64_t(int64_t)> position) {
  std::size_t end = positions_.size();
  for (int64_t i = 0; i < rows.size(); ++i) end = std::max<std::size_t>(end, rows[i] + 1);
  if (end > positions_.capacity())
    check_memory("the index of the KV cache", static_cast<int64_t>(end * (sizeof(int32_t) + heads_.count * 8)));
  for (Slots& slots : slots_) slots.by_row.resize(std::max(end, slots.by_row.size()));
  positions_.resize(end, kEmpty);

  for (int64_t head = heads_.first; head < heads_.end(); ++head) {
    Slots& slots = slots_[head - heads_.first];
    int64_t missing = -std::ssize(slots.free);
    for (int64_t i = 0; i < rows.size(); ++i) missing += slots.by_row[rows[i]] == nullptr && owns(head, position(i));
    // A chunk at a time, so that one which is written token by token still lies together.
    if (missing > 0) add_free_slots(slots, round_up(missing, kChunk));
  }
}

/// Slabs double in size up to a huge page, so less than one of those lies unused.
void KvStore::add_free_slots(Slots& slots, int64_t count) {
  const int64_t stride = slot_bytes();
  const auto most_free = static_cast<std::size_t>(slots.made + count);
  if (most_free > slots.free.capacity()) slots.free.reserve(2 * most_free);  // So that `place` cannot throw.
  const int64_t lacking = count - std::ssize(unused_) / stride;
  if (lacking > 0) {
    const int64_t bytes = std::max(lacking * stride, std::min(slab_bytes_, kHugePage));
    slabs_.emplace_back(bytes > kHugePage ? round_up(bytes, kHugePage) : bytes, kPurpose);
    slab_bytes_ += slabs_.back().size();
  }
  slots.made += count;
  slots.free.insert(slots.free.begin(), count, nullptr);
  for (int64_t i = count - 1; i >= 0; --i) {
    if (std::ssize(unused_) < stride) unused_ = {slabs_.back().data(), static_cast<std::size_t>(slabs_.back().size())};
    slots.free[i] = unused_.data();
    unused_ = unused_.subspan(stride);
  }
}

void KvStore::place(int64_t row, int64_t position) {
  positions_[row] = static_cast<int32_t>(position);
  for (int64_t head = heads_.first; head < heads_.end(); ++head) {
    auto& [by_row, free, made] = slots_[head - heads_.first];
    const bool is_owned = owns(head, position);
    if (is_owned == (by_row[row] != nullptr)) continue;
    filled_slots_ += is_owned ? 1 : -1;
    if (is_owned) {
      by_row[row] = free.back();
      free.pop_back();
    } else {
      free.push_back(std::exchange(by_row[row], nullptr));
    }
  }
}

void KvStore::sort_free_slots() {
  for (Slots& slots : slots_) std::ranges::sort(slots.free, std::greater<>());
}

KvRows KvStore::rows_of(int64_t head) const {
  return {.slots = slots_[head - heads_.first].by_row.data(),
          .value_offset = value_offset_,
          .measures_offset = measures_offset_};
}

}  // namespace symfuse::detail
