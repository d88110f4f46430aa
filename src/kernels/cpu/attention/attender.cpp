#include "kernels/cpu/attention/attender.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <utility>

#include "kernels/cpu/isa.h"
#include "symfuse/limits.h"

namespace symfuse::detail {
namespace {

/// A band's scores, its queries and one panel fit an L1 cache of 32 KiB. It divides into tiles of 4 and of 6.
constexpr int64_t kBandRows = 24;

/// More would spread the packing little thinner, and push the states out of the L2 cache.
constexpr int64_t kMostQueries = 16 * kBandRows;

/// Zeros in every `KvType`. It stands in for a row that is missing, and is where sums start.
alignas(kCacheLine) constexpr std::array<std::byte, 4 * kMaxHeadSize> kZeros{};

Range widened(Range range, int64_t step) {
  const int64_t first = range.first & -step;
  return {first, ((range.end() + step - 1) & -step) - first};
}

}  // namespace

int64_t Attender::most_queries(const KernelTable& table, const AttentionRules& rules, int64_t scratch_bytes) {
  const auto bytes_for = [&](int64_t queries) { return Attender(table, rules, nullptr, queries).scratch_.used(); };
  const int64_t shared = bytes_for(0);
  return std::min(kMostQueries, (scratch_bytes - shared) / (bytes_for(kBandRows) - shared) * kBandRows);
}

Attender::Attender(const KernelTable& table, const AttentionRules& rules, std::byte* scratch, int64_t queries)
    : table_(table),
      kernels_(*table.attention),
      rules_(rules),
      floats_(kernels_for(table, DType::kFloat32).gemm[static_cast<int>(DType::kFloat32)]),
      are_keys_in_pairs_(rules.format.keys.kernels(table).to_pairs.keys != nullptr),
      are_values_in_pairs_(rules.format.values.kernels(table).to_pairs.values != nullptr),
      depth_(round_up(rules.format.keys.size, kernels_.depth_step)),
      most_queries_(queries),
      scratch_(scratch),
      scores_(scratch_.take<float>(kBandRows * kChunk)),
      sums_(scratch_.take<float>(kBandRows * kChunk)),
      queries_(scratch_.take<Query>(queries)),
      query_pairs_(scratch_.take<std::byte>(queries * depth_ * 2)),
      key_pairs_(scratch_.take<std::byte>(kChunk * depth_ * 2)),
      value_panels_(scratch_.take<std::byte>(kChunk * round_up(rules.format.values.size, table.panel_columns) *
                                             (are_values_in_pairs_ ? 2 : 4))),
      pending_states_(
          scratch_.take<float>(StateTree::kMostPending * queries * States::pitch_for(rules.format.values.size))),
      walk_(kernels_, rules, scratch_, queries),
      query_floats_(scratch_.take<float>(queries * depth_)),
      key_floats_(scratch_.take<std::byte>(kChunk * depth_ * 4)) {}

States Attender::pending_states(int level) const {
  const int64_t pitch = States::pitch_for(rules_.format.values.size);
  return {pending_states_ + level * most_queries_ * pitch, rules_.format.values.size, pitch};
}

void Attender::run(const AttentionTask& task, const States& result) {
  task_ = &task;
  result.clear(task.queries.count);
  StateTree tree(kernels_, task.queries.count);
  walk_.run(task, [&](Tile& tile, const Tile* next) {
    if (tree.pending() == 0) pack_queries();
    attend(tile, next, states_for(tile, next, tree, result));
  });
  if (tree.pending() > 0) tree.finish();
}

void Attender::pack_queries() {
  const AttentionTask& task = *task_;
  const int64_t size = rules_.format.keys.size;
  for (int64_t i = 0; i < task.queries.count; ++i) {
    const int64_t query = task.queries.first + i;
    float* const floats = query_floats_ + i * depth_;
    kernels_for(table_, task.q.type).widen(floats, task.q.row(query, rules_.group), size);
    std::fill(floats + size, floats + depth_, 0.F);
    kernels_.pack_query(queries_[i], query_pairs_ + i * depth_ * 2, floats, depth_,
                        rules_.scale * std::numbers::log2e_v<float>);
    queries_[i].slope = task.slopes != nullptr ? task.slopes[query % rules_.group] : 0;
    queries_[i].position = static_cast<int32_t>(task.context.position_of_query(query / rules_.group));
  }
}

/// Folding a tile in is the same arithmetic as merging its states. So a stripe's only tile needs none of its own, if
/// the next merge would be with the stripe before.
States Attender::states_for(const Tile& tile, const Tile* next, StateTree& tree, const States& result) const {
  if (tree.pending() > 0) {
    if (tree.newest_stripe() == tile.stripe) return tree.newest();
    tree.advance_to(tile.stripe);
    const int64_t following = next != nullptr ? next->stripe : kStripes;
    if (joins_earlier(tree.newest_stripe(), tile.stripe, following)) return tree.newest();
  }
  const States states = tree.pending() == 0 ? result : pending_states(tree.pending());
  states.clear(task_->queries.count);
  tree.add(tile.stripe, states);
  return states;
}

void Attender::attend(Tile& tile, const Tile* next, const States& states) {
  const HeadFormat& format = rules_.format;
  packed_columns_ = widened(tile.columns, std::max<int64_t>(table_.panel_columns, kPackStep));
  const int64_t queries = walk_.queries_of(tile.viewers).count;
  is_direct_ = queries <= std::min(format.keys.kernels(table_).most_direct_queries,
                                   format.values.kernels(table_).most_direct_queries);
  const int64_t columns = packed_columns_.count;
  const int64_t products = ceil_div(queries, floats_.rows) * ceil_div(columns + states.width(), table_.panel_columns);
  const int64_t words = depth_ / (are_keys_in_pairs_ ? 2 : 1) + states.width() / (are_values_in_pairs_ ? 2 : 1);
  const int64_t steps = is_direct_ ? columns * words / 32 : 2 * columns / kPackStep + products;
  lookahead_.begin(next, task_->rows, format, steps);

  measure(tile);
  has_key_pairs_ = has_key_floats_ = false;
  if (const KvKernels& values = format.values.kernels(table_); !is_direct_) {
    pack((are_values_in_pairs_ ? values.to_pairs : values.to_floats).values, value_panels_, tile.values.data(),
         value_peaks_.data(), format.values.size);
  }

  // Viewers that see nothing here part the others into runs.
  for (int64_t viewer = tile.viewers.first; viewer < tile.viewers.end(); ++viewer) {
    Range run{viewer, 0};
    for (; viewer < tile.viewers.end() && tile.sights[viewer].end > 0; ++viewer, ++run.count) {
      const Range own = walk_.queries_of({viewer, 1});
      for (int64_t query = own.first; query < own.end(); ++query) queries_[query].sight = tile.sights[viewer];
    }
    if (run.count == 0) continue;
    const Range seeing = walk_.queries_of(run);
    for (int64_t done = 0; done < seeing.count; done += kBandRows)
      attend_band(tile, seeing.part(done, kBandRows), states);
  }
}

/// Also puts zeros in the place of rows that are missing, and of values that are not finite.
void Attender::measure(Tile& tile) {
  const KvRows& rows = task_->rows;
  const auto leave_out = [&](int64_t column) {
    tile.keys[column] = tile.values[column] = kZeros.data();
    tile.positions[column] = 0;
    key_lengths_[column] = value_peaks_[column] = 1;
  };
  for (int64_t column = packed_columns_.first; column < tile.columns.first; ++column) leave_out(column);
  for (int64_t column = tile.columns.end(); column < packed_columns_.end(); ++column) leave_out(column);
  const bool are_measured = rows.slots != nullptr;
  const int64_t offset = rows.measures_offset;
  for (int64_t column = tile.columns.first, end = tile.columns.end(); column < end; ++column) {
    if (tile.keys[column] == nullptr) {
      leave_out(column);
    } else if (are_measured) {
      const auto& measures = *reinterpret_cast<const Measures*>(tile.keys[column] + offset);
      key_lengths_[column] = measures.key_length;
      value_peaks_[column] = measures.value_peak;
    }
  }
  if (const int64_t from = tile.columns.first; !are_measured) {
    rules_.format.measure(table_, &key_lengths_[from], &value_peaks_[from], &tile.keys[from], &tile.values[from],
                          tile.columns.count);
  }

  // Lengths order like their bits, with NaN on top.
  int32_t shortest = std::numeric_limits<int32_t>::max();
  int32_t longest = 0;
  for (int64_t column = tile.columns.first; column < tile.columns.end(); ++column) {
    const int32_t bits = std::bit_cast<int32_t>(std::abs(key_lengths_[column]));
    shortest = std::min(shortest, bits);
    longest = std::max(longest, bits);
  }
  shortest_key_ = std::bit_cast<float>(shortest);
  longest_key_ = std::bit_cast<float>(longest);
  if (!std::isnan(longest_key_)) return;
  longest_key_ = std::numeric_limits<float>::infinity();
  for (int64_t column = tile.columns.first; column < tile.columns.end(); ++column) {
    if (!std::isnan(value_peaks_[column])) continue;
    tile.values[column] = kZeros.data();
    value_peaks_[column] = 1;
  }
}

void Attender::pack(Pack packer, std::byte* panels, const std::byte* const* rows, const float* measures, int64_t size) {
  for (int64_t first = packed_columns_.first; first < packed_columns_.end(); first += kPackStep) {
    lookahead_.step();
    packer(panels, rows, measures, first, size);
  }
}

void Attender::attend_band(const Tile& tile, Range band, const States& states) {
  int32_t first = kChunk;
  int32_t end = 0;
  for (int64_t query = band.first; query < band.end(); ++query) {
    first = std::min(first, queries_[query].sight.first);
    end = std::max(end, queries_[query].sight.end);
  }
  const Range columns = widened({first, end - first}, table_.panel_columns);
  const bool has_float_scores = score(tile, band, columns);

  std::array<Total, kBandRows> totals;
  std::array<Blend, kBandRows> blends;
  kernels_.weigh({.queries = queries_ + band.first,
                  .rows = band.count,
                  .first = columns.first,
                  .end = columns.end(),
                  .key_lengths = key_lengths_.data(),
                  .value_peaks = are_values_in_pairs_ ? value_peaks_.data() : nullptr,
                  .positions = tile.positions.data(),
                  .soft_cap = rules_.soft_cap * std::numbers::log2e_v<float>,
                  .longest_in_pairs = are_keys_in_pairs_ ? kLongestInPairs : -1,
                  .float_scores = has_float_scores ? sums_ : nullptr,
                  .scores = scores_,
                  .totals = totals.data(),
                  .blends = blends.data()});
  for (int64_t i = 0; i < band.count; ++i) states.add_total(band.first + i, totals[i], blends[i]);
  add_values(tile, band, columns, states, blends.data());
}

/// Multiplies the weights by the values, as many of their elements at a time as the scores had columns.
void Attender::add_values(const Tile& tile, Range band, Range columns, const States& states, const Blend* blends) {
  const KvFormat& format = rules_.format.values;
  const auto* const weights = reinterpret_cast<const std::byte*>(scores_);
  const int64_t bytes = are_values_in_pairs_ ? 2 : 4;
  for (int64_t done = 0; done < format.size; done += kChunk) {
    const int64_t count = std::min(kChunk, format.size - done);
    if (is_direct_) {
      format.kernels(table_).direct[band.count - 1].values({weights, kChunk * 4, tile.values.data(),
                                                            value_peaks_.data(), columns.first, columns.end(), done,
                                                            count, sums_, &lookahead_.cursor()});
    } else {
      multiply(are_values_in_pairs_ ? kernels_.pairs : floats_,
               {.a = weights + columns.first * bytes,
                .a_stride = kChunk * 4,
                .b = value_panels_ + (done * kChunk + columns.first * table_.panel_columns) * bytes,
                .panel_stride = kChunk * table_.panel_columns * bytes,
                .depth = columns.count,
                .sums = reinterpret_cast<std::byte*>(sums_)},
               band.count, count);
    }
    (are_values_in_pairs_ ? kernels_.blend_integers
                          : kernels_.blend_floats)({states.values(band.first) + done, states.stride(), sums_, kChunk,
                                                    blends, band.count, std::min(kChunk, states.width() - done)});
  }
}

/// Multiplies in pairs, in floats or in both, as the band's scores need it. Returns whether any are in floats.
bool Attender::score(const Tile& tile, Range band, Range columns) {
  bool needs_pairs = false;
  bool needs_floats = !are_keys_in_pairs_;
  for (int64_t query = band.first; are_keys_in_pairs_ && query < band.end(); ++query) {
    needs_pairs |= queries_[query].length * shortest_key_ <= kLongestInPairs;
    needs_floats |= queries_[query].length * longest_key_ > kLongestInPairs;
  }
  if (needs_pairs) multiply_keys(tile, band, columns, true);
  if (needs_floats) multiply_keys(tile, band, columns, false);
  return needs_floats;
}

void Attender::multiply_keys(const Tile& tile, Range band, Range columns, bool in_pairs) {
  const KvFormat& format = rules_.format.keys;
  const KvKernels& keys = format.kernels(table_);
  const int64_t row_bytes = depth_ * (in_pairs ? 2 : 4);
  const std::byte* const queries =
      (in_pairs ? query_pairs_ : reinterpret_cast<const std::byte*>(query_floats_)) + band.first * row_bytes;
  float* const out = in_pairs ? scores_ : sums_;
  if (is_direct_ && in_pairs == are_keys_in_pairs_) {
    keys.direct[band.count - 1].keys({queries, row_bytes, tile.keys.data(), key_lengths_.data(), columns.first,
                                      columns.end(), 0, format.size, out, &lookahead_.cursor()});
    return;
  }
  std::byte* const panels = in_pairs ? key_pairs_ : key_floats_;
  if (!std::exchange(in_pairs ? has_key_pairs_ : has_key_floats_, true))
    pack((in_pairs ? keys.to_pairs : keys.to_floats).keys, panels, tile.keys.data(), key_lengths_.data(), format.size);
  multiply(in_pairs ? kernels_.pairs : floats_,
           {.a = queries,
            .a_stride = row_bytes,
            .b = panels + columns.first * row_bytes,
            .panel_stride = table_.panel_columns * row_bytes,
            .depth = depth_,
            .sums = reinterpret_cast<std::byte*>(out + columns.first)},
           band.count, columns.count);
}

/// Each panel meets all rows while it is in the L1 cache.
void Attender::multiply(const GemmKernel& kernel, TileArgs args, int64_t rows, int64_t columns) {
  args.start = kZeros.data();
  args.sums_stride = kChunk * 4;
  args.prefetch = reinterpret_cast<std::uintptr_t>(args.a);
  const int64_t tiles = ceil_div(rows, kernel.rows);
  const int64_t tile_rows = ceil_div(rows, tiles);
  const std::byte* const a = args.a;
  std::byte* const sums = args.sums;
  for (int64_t column = 0; column < columns; column += table_.panel_columns, args.b += args.panel_stride) {
    for (int64_t row = 0; row < rows; row += tile_rows) {
      lookahead_.step();
      args.a = a + row * args.a_stride;
      args.sums = sums + row * args.sums_stride + column * 4;
      kernel.tile[std::min(tile_rows, rows - row) - 1].run(args);
    }
  }
}

}  // namespace symfuse::detail
