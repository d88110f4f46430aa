#include "backend/cells.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

constexpr std::uint16_t kHidden = 0xfc00;  // Minus infinity.

/// The positions of the rows that were saved last. It keeps at least `kKept`, which is more than a prompt cache holds.
class SavedPositions {
 public:
  void remember(std::string_view row, std::int32_t position) {
    if (recent_.size() == kKept) older_ = std::exchange(recent_, {});
    recent_.insert_or_assign(hash_(row), position);
  }

  std::int32_t recall(std::string_view row) const {
    const std::size_t hash = hash_(row);
    for (const auto* const table : {&recent_, &older_}) {
      if (const auto found = table->find(hash); found != table->end()) return found->second;
    }
    return Cells::kUnknown;
  }

 private:
  static constexpr std::size_t kKept = 1 << 21;

  std::hash<std::string_view> hash_;
  std::unordered_map<std::size_t, std::int32_t> recent_;
  std::unordered_map<std::size_t, std::int32_t> older_;
};

/// The process's only one, for whoever has the leader's turn.
SavedPositions& saved_positions() {
  static auto* const only = new SavedPositions;  // ggml may use it while the process ends.
  return *only;
}

/// What `data`, which has `part` of a cache's bytes, holds of a row.
std::string_view row_in(const ggml_tensor& cache, Span part, const std::byte* data, int64_t row) {
  const Address first = std::max(address_of(cache) + row * cache.nb[1], part.first);
  const Address end = std::min(address_of(cache) + (row + 1) * cache.nb[1], part.end());
  return {reinterpret_cast<const char*>(data) + (first - part.first), end - first};
}

std::span<const std::int32_t> list_of(const Array& lists, int64_t slice) {
  return {reinterpret_cast<const std::int32_t*>(lists.data + slice * lists.strides[1]),
          static_cast<std::size_t>(lists.sizes[0])};
}

}  // namespace

int64_t CellMask::cell(int64_t slice, int64_t column) const {
  return lists.data != 0 ? list_of(lists, slice)[column] : first_cell + slice * slice_step + column;
}

int64_t CellMask::column(int64_t slice, int64_t wanted) const {
  int64_t found = wanted - first_cell - slice * slice_step;
  if (lists.data != 0) {  // llama.cpp lists them in rising order, and pads the end.
    const std::span list = list_of(lists, slice);
    found = std::ranges::partition_point(list, [&](int64_t each) { return each >= 0 && each < wanted; }) - list.begin();
  }
  return found >= 0 && found < mask.sizes[0] && cell(slice, found) == wanted ? found : -1;
}

RowRange rows_in(const ggml_tensor& cache, Span part) {
  const auto first = static_cast<int64_t>((part.first - address_of(cache)) / cache.nb[1]);
  const auto end = static_cast<int64_t>((part.end() - address_of(cache) + cache.nb[1] - 1) / cache.nb[1]);
  return {first, end - first};
}

void Cells::arrange(CacheAccess& access, const CellMask& mask, std::span<const int64_t> written, bool narrows) {
  access.written.assign(written.begin(), written.end());
  for (const int64_t cell : written) forget(cell);

  // A token continues the text of the one before it, if it sees that. Where the batch writes nothing, the last column
  // that a token sees stands in for its cell.
  const int64_t tokens = mask.mask.rows();
  const int64_t in_a_slice = mask.mask.sizes[1];
  const auto continues = [&](int64_t token) {
    if (token % in_a_slice == 0) return false;
    int64_t column = written.empty() ? mask.mask.sizes[0] - 1 : mask.column(token / in_a_slice, written[token - 1]);
    while (written.empty() && column >= 0 && mask_row(mask.mask, token - 1)[column] == kHidden) --column;
    return column >= 0 && mask_row(mask.mask, token)[column] != kHidden;
  };
  texts_.clear();
  entries_.clear();
  plain_columns_.resize(tokens);
  for (int64_t first = 0, end = 1; first < tokens; first = end++) {
    while (end < tokens && continues(end)) ++end;
    add_text(mask, {first, end - first});
  }

  bool has_moved_cells = false;
  for (const Text& text : texts_) {
    number(text, written);
    has_moved_cells |= sort(text);
  }
  for (const Text& text : std::span(texts_).first(has_moved_cells ? texts_.size() : 0)) sort(text);

  ++batch_;
  access.texts.clear();
  access.runs.clear();
  blocks_seen_.clear();
  for (const Text& text : texts_) add_runs(access, text);
  std::ranges::sort(blocks_seen_);
  blocks_seen_.erase(std::ranges::unique(blocks_seen_).begin(), blocks_seen_.end());
  access.positions.clear();
  for (const int64_t cell : written) {
    access.positions.push_back(positions_[cell]);
    read_in_[cell] = 0;
  }
  access.mask.clear();
  if (!narrows && !std::ranges::all_of(texts_, [&](const Text& text) { return is_causal(mask, text); }))
    access.gather_mask(mask.mask);
}

/// Its entries are the cells that any of its tokens sees.
void Cells::add_text(const CellMask& mask, RowRange tokens) {
  const auto columns = static_cast<std::int32_t>(mask.mask.sizes[0]);
  is_seen_.assign(columns, 0);
  std::uint16_t* const is_seen = is_seen_.data();
  for (int64_t token = tokens.first; token < tokens.first + tokens.count; ++token) {
    const std::uint16_t* const row = mask_row(mask.mask, token);
    std::int32_t seen = 0;
    std::uint16_t biases = 0;
    for (std::int32_t column = 0; column < columns; ++column) {  // Without a branch, so that it vectorizes.
      const std::uint16_t sees = row[column] != kHidden ? 0xffff : 0;
      is_seen[column] |= sees;
      biases |= sees & row[column];
      seen += sees & 1;
    }
    plain_columns_[token] = biases == 0 ? seen : -1;
  }
  const int64_t first = std::ssize(entries_);
  const int64_t slice = tokens.first / mask.mask.sizes[1];
  for (std::int32_t column = 0; column < columns; ++column) {
    const int64_t cell = is_seen[column] != 0 ? mask.cell(slice, column) : -1;
    if (cell < 0) continue;
    make_room(cell);
    entries_.push_back({static_cast<std::int32_t>(cell), column});
  }
  texts_.push_back({tokens, {first, std::ssize(entries_) - first}});
}

/// Cells of unknown origin, as those from a file, follow the known ones in their own order. The text's tokens are last.
void Cells::number(const Text& text, std::span<const int64_t> written) {
  constexpr std::int32_t kOwn = -2;
  const std::span own = written.empty() ? written : written.subspan(text.tokens.first, text.tokens.count);
  for (const int64_t cell : own) positions_[cell] = positions_[cell] == kUnknown ? kOwn : positions_[cell];
  std::int32_t next = 0;
  for (const Entry& entry : entries_of(text)) next = std::max(next, positions_[entry.cell] + 1);
  for (const Entry& entry : entries_of(text)) {
    if (positions_[entry.cell] == kUnknown) positions_[entry.cell] = next++;
  }
  for (const int64_t cell : own) {
    if (positions_[cell] == kOwn) positions_[cell] = next++;
  }
  next_unused_ = std::max(next_unused_, next);
}

/// Two cells have one position if sequences have been merged. The second then moves beyond all, and this returns true.
bool Cells::sort(const Text& text) {
  const std::span entries = entries_of(text);
  const auto position = [&](const Entry& entry) { return positions_[entry.cell]; };
  if (std::ranges::adjacent_find(entries, std::greater_equal(), position) == entries.end()) return false;
  std::ranges::sort(entries, {}, position);
  bool has_moved = false;
  for (std::int32_t last = kUnknown; const Entry& entry : entries) {
    if (std::exchange(last, position(entry)) != position(entry)) continue;
    positions_[entry.cell] = next_unused_++;
    has_moved = true;
  }
  return has_moved;
}

/// Whether its tokens are its last entries, and each sees exactly those up to its own.
bool Cells::is_causal(const CellMask& mask, const Text& text) const {
  const auto [first, count] = text.tokens;
  const int64_t before = text.entries.count - count;
  if (count == 1) return plain_columns_[first] == text.entries.count;
  if (before < 0) return false;
  const Entry* const last = &entries_[text.entries.first + before];
  for (int64_t i = 0; i < count; ++i) {
    const std::uint16_t* const row = mask_row(mask.mask, first + i);
    const auto is_hidden = [&](const Entry& entry) { return row[entry.column] == kHidden; };
    if (plain_columns_[first + i] != before + i + 1 || !std::all_of(last + i + 1, last + count, is_hidden))
      return false;
  }
  return true;
}

void Cells::add_runs(CacheAccess& access, const Text& text) {
  std::vector<CacheAccess::Run>& runs = access.runs;
  const int64_t before = std::ssize(runs);
  for (const auto [cell, column] : entries_of(text)) {
    read_in_[cell] = batch_;
    if (blocks_seen_.empty() || blocks_seen_.back() != cell / kBlock) blocks_seen_.push_back(cell / kBlock);
    CacheAccess::Run* const run = std::ssize(runs) > before ? &runs.back() : nullptr;
    if (run != nullptr && run->cell + run->count == cell && run->column + run->count == column) {
      ++run->count;
    } else {
      runs.push_back({cell, column, 1});
    }
  }
  access.texts.push_back({text.tokens.count, text.entries.count, std::ssize(runs) - before});
}

void Cells::make_room(int64_t cell) {
  if (cell < std::ssize(positions_)) return;
  positions_.resize((cell / kBlock + 1) * kBlock, kUnknown);
  read_in_.resize(positions_.size());
}

void Cells::forget(int64_t cell) {
  make_room(cell);
  positions_[cell] = kUnknown;
}

void Cells::forget_all() {
  positions_.clear();
  next_unused_ = 0;
}

void Cells::note_saved(Span part, const std::byte* data) const {
  const ggml_tensor& keys = *last_keys;
  const auto [first, count] = rows_in(keys, part);
  for (int64_t row = first; row < std::min(first + count, std::ssize(positions_)); ++row) {
    if (positions_[row] != kUnknown) saved_positions().remember(row_in(keys, part, data, row), positions_[row]);
  }
}

void Cells::note_restored(Span part, const std::byte* data) {
  const ggml_tensor& keys = *last_keys;
  const auto [first, count] = rows_in(keys, part);
  for (int64_t row = first; row < first + count; ++row) {
    make_room(row);
    positions_[row] = saved_positions().recall(row_in(keys, part, data, row));
    next_unused_ = std::max(next_unused_, positions_[row] + 1);
  }
}

}  // namespace symfuse::llama
