#include "kernels/cpu/attention/tiles.h"

#include <limits>
#include <optional>
#include <utility>

namespace symfuse::detail {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

/// A bias is written in whole vectors, from any column on.
constexpr int64_t kBiasFloats = kChunk + 16;

/// Gathering and packing a row costs about as much as its products with this many queries.
constexpr int64_t kCostOfGathering = 16;

}  // namespace

TileWalk::TileWalk(const AttentionKernels& kernels, const AttentionRules& rules, Carver& scratch, int64_t queries)
    : kernels_(kernels), rules_(rules), viewers_(scratch.take<Viewer>(queries)) {
  for (Tile& tile : tiles_) {
    tile.sights = scratch.take<Sight>(queries);
    tile.biases = scratch.take<float>(queries * kBiasFloats);
  }
}

void TileWalk::run(const AttentionTask& task, Visit visit) {
  task_ = &task;
  visit_ = &visit;
  added_ = 0;
  find_viewers();
  // A chunk waits for the next one's turn, while the addresses of its rows come from memory.
  std::optional<std::pair<int64_t, Range>> waiting;
  const auto add_waiting_chunk = [&] {
    if (const auto chunk = std::exchange(waiting, std::nullopt)) add_chunk(chunk->first, chunk->second);
  };
  const bool may_be_sparse = task.mask.data != nullptr || task.context.has_gaps();
  for (int64_t stripe = task.stripes.first; stripe < task.stripes.end(); ++stripe) {
    if (may_be_sparse && (stripe % kStripesInAShard == 0 || stripe == task.stripes.first)) {
      // If several tasks share a shard, the first does the gathering.
      add_waiting_chunk();
      const Range shard{stripe / kStripesInAShard * kStripesInAShard, kStripesInAShard};
      for (int64_t viewer = 0; viewer < viewer_count_; ++viewer) {
        viewers_[viewer].gathers = is_sparse(viewers_[viewer], shard);
        if (viewers_[viewer].gathers && stripe == shard.first) gather(viewer, shard);
      }
    }
    for_each_chunk({stripe, 1}, [&](Range entries) {
      fetch_slots(entries);
      add_waiting_chunk();
      waiting = {stripe, entries};
    });
  }
  add_waiting_chunk();
  if (added_ > 0) visit(tiles_[(added_ - 1) % 2], nullptr);
}

void TileWalk::find_viewers() {
  const AttentionTask& task = *task_;
  queries_in_a_viewer_ = task.mask.head_stride == 0 ? rules_.group : 1;
  first_viewer_ = task.queries.first / queries_in_a_viewer_;
  viewer_count_ = ceil_div(task.queries.end(), queries_in_a_viewer_) - first_viewer_;
  for (int64_t viewer = 0; viewer < viewer_count_; ++viewer) {
    const int64_t query = (first_viewer_ + viewer) * queries_in_a_viewer_;
    viewers_[viewer] = {rules_.entries_seen_by(task.context, query / rules_.group),
                        task.mask.data != nullptr ? task.mask.row(query, rules_.group) : nullptr, false};
  }
  const int64_t first = viewers_[0].entries.first;
  const int64_t end = viewers_[viewer_count_ - 1].entries.end();
  chunks_ = {};
  if (first == end) return;
  chunks_.first = task.context.position(first) / kChunk;
  chunks_.count = task.context.position(end - 1) / kChunk + 1 - chunks_.first;
}

/// A subtree has every so-manyth chunk. Those without entries are passed over, however many they are.
inline void TileWalk::for_each_chunk(Range stripes, FunctionRef<void(Range)> visit) const {
  const Context& context = task_->context;
  const int64_t period = kStripes / stripes.count;
  const auto first_from = [&](int64_t chunk) { return chunk + ((stripe_of(stripes.first) - chunk) & (period - 1)); };
  for (int64_t chunk = first_from(chunks_.first); chunk < chunks_.end();) {
    const Range entries = context.entries_at({chunk * kChunk, kChunk});
    if (entries.count > 0) visit(entries);
    chunk = entries.count > 0 ? chunk + period : first_from(context.position(entries.first) / kChunk);
  }
}

/// What `viewer` sees of the chunk that has these entries.
Sight TileWalk::look(const Viewer& viewer, Range entries, float* bias, int32_t& kept) const {
  const Context& context = task_->context;
  entries = entries.within(viewer.entries);
  kept = 0;
  if (entries.count == 0) return {};
  const auto column_of = [&](int64_t index) {
    return static_cast<int32_t>(context.position(entries.first + index) % kChunk);
  };
  const auto count = static_cast<int32_t>(entries.count);
  const int32_t start = column_of(0);
  const bool has_gaps = column_of(count - 1) - start >= count;

  MaskSummary seen{count, 0, count, true};
  if (viewer.mask != nullptr) {
    const DType type = task_->mask.type;
    const ReadMask read = kernels_.read_mask[type == DType::kUInt8 ? 3 : static_cast<int>(type)];
    seen = read(bias + start, viewer.mask + entries.first * size_of(type), count);
  } else if (has_gaps) {
    std::fill_n(bias + start, count, 0.F);
  }
  kept = seen.kept;
  if (kept == 0) return {};
  for (int32_t index = count - 1; has_gaps && index > 0; --index) {  // Spreads the entries out to their columns.
    bias[column_of(index)] = bias[start + index];
    std::fill(bias + column_of(index - 1) + 1, bias + column_of(index), kMinusInfinity);
  }
  return {has_gaps || !seen.is_plain ? bias : nullptr, column_of(seen.first), column_of(seen.end - 1) + 1};
}

/// It follows from the positions that the viewer sees alone, since gathering changes the order of the sums.
bool TileWalk::is_sparse(const Viewer& viewer, Range shard) const {
  int64_t all_kept = 0;
  Range span;  // In the shard's chunks, laid end to end.
  for_each_chunk(shard, [&](Range entries) {
    std::array<float, kBiasFloats> bias;
    int32_t kept = 0;
    const Sight sight = look(viewer, entries, bias.data(), kept);
    if (kept == 0) return;
    const int64_t start = task_->context.position(entries.first) / kChunk / kShards * kChunk;
    if (all_kept == 0) span.first = start + sight.first;
    span.count = start + sight.end - span.first;
    all_kept += kept;
  });
  return all_kept * (rules_.group + kCostOfGathering) < span.count * rules_.group;
}

/// Always inline: GCC drops the calls of a function that only prefetches.
[[gnu::always_inline]] inline void TileWalk::fetch_slots(Range entries) const {
  const std::byte* const* const slots = task_->rows.slots;
  for (int64_t i = 0; slots != nullptr && i < entries.count + 7; i += 8) {
    const int64_t row = task_->context.row(entries.first + std::min(i, entries.count - 1));
    __builtin_prefetch(static_cast<const void*>(slots + row), 0, 2);
  }
}

void TileWalk::add_chunk(int64_t stripe, Range entries) {
  Tile& chunk = tile();
  int32_t first = kChunk;
  int32_t end = 0;
  for (int64_t viewer = 0; viewer < viewer_count_; ++viewer) {
    int32_t kept = 0;
    const Viewer& who = viewers_[viewer];
    const Sight sight = who.gathers ? Sight{} : look(who, entries, chunk.biases + viewer * kBiasFloats, kept);
    chunk.sights[viewer] = sight;
    if (kept == 0) continue;
    first = std::min(first, sight.first);
    end = std::max(end, sight.end);
  }
  if (end == 0) return;
  chunk.stripe = stripe;
  chunk.columns = {first, end - first};
  chunk.viewers = {0, viewer_count_};
  if (entries.count < kChunk) chunk.keys.fill(nullptr);
  const Context& context = task_->context;
  if (const int64_t start = context.position(entries.first);
      context.position(entries.end() - 1) - start < entries.count) {
    place(start % kChunk, entries);
  } else {
    for (int64_t entry = entries.first; entry < entries.end(); ++entry)
      place(context.position(entry) % kChunk, {entry, 1});
  }
  hand_over();
}

void TileWalk::gather(int64_t viewer, Range shard) {
  int32_t filled = 0;
  const auto close_tile = [&] {
    Tile& gathered = tile();
    gathered.stripe = shard.first;
    gathered.columns = {0, filled};
    gathered.viewers = {viewer, 1};
    gathered.sights[viewer] = {gathered.biases, 0, filled};
    filled = 0;
    hand_over();
  };
  for_each_chunk(shard, [&](Range entries) {
    std::array<float, kBiasFloats> bias;
    int32_t kept = 0;
    const Sight sight = look(viewers_[viewer], entries, bias.data(), kept);
    for (int64_t entry = entries.first; kept > 0; ++entry) {
      const int64_t column = task_->context.position(entry) % kChunk;
      const float own_bias = sight.bias != nullptr ? sight.bias[column] : 0;
      if (column < sight.first || own_bias == kMinusInfinity) continue;
      tile().biases[filled] = own_bias;
      place(filled++, {entry, 1});
      --kept;
      if (filled == kChunk) close_tile();
    }
  });
  if (filled > 0) close_tile();
}

/// These entries have consecutive positions. The loops work on copies, so that they vectorize.
inline void TileWalk::place(int64_t column, Range entries) {
  const Context context = task_->context;
  const KvRows rows = task_->rows;
  Tile& to = tile();
  const auto position = static_cast<int32_t>(context.position(entries.first));
  for (int32_t i = 0; i < entries.count; ++i) to.positions[column + i] = position + i;
  for (int64_t i = 0; i < entries.count; ++i) to.keys[column + i] = rows.key(context.row(entries.first + i));
  for (int64_t i = 0; i < entries.count; ++i) to.values[column + i] = rows.value(context.row(entries.first + i));
}

/// A tile is visited once the next is known, so that its rows can be fetched meanwhile.
void TileWalk::hand_over() {
  if (added_ > 0) (*visit_)(tiles_[(added_ - 1) % 2], &tile());
  ++added_;
}

}  // namespace symfuse::detail
