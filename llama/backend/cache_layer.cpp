#include "backend/cache_layer.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

/// Rows travel in parcels that stay in the CPU's caches.
constexpr int64_t kParcelBytes = 1 << 20;

int64_t row_bytes(const Resident& tensor) { return static_cast<int64_t>(tensor.tensor().nb[1]); }

Span span_of_rows(const Resident& tensor, int64_t first, int64_t count = 1) {
  return {tensor.span().first + first * row_bytes(tensor), count * row_bytes(tensor)};
}

}  // namespace

CacheLayer::CacheLayer(Leader& leader, const MakeCache& shape, Resident& keys, Resident* values)
    : shape_(shape), tensors_(values != nullptr ? std::vector{&keys, values} : std::vector{&keys}) {
  leader.give(shape_);
}

bool CacheLayer::has_shape(MakeCache shape, const Resident* values) const {
  shape.id = shape_.id;
  return shape == shape_ && (values == nullptr || values == tensors_.back());
}

void CacheLayer::prepare(Leader& leader, const Cells& cells) {
  const std::span positions = cells.positions();
  placed_.resize(std::max(placed_.size(), positions.size()), Cells::kUnknown);
  std::vector<int64_t> misplaced;
  for (const int64_t block : cells.blocks_seen()) {
    const int64_t first = block * Cells::kBlock;
    if (std::memcmp(&placed_[first], &positions[first], Cells::kBlock * sizeof placed_[0]) == 0) continue;
    for (int64_t row = first; row < first + Cells::kBlock; ++row) {
      if (placed_[row] != positions[row] && cells.is_read(row)) misplaced.push_back(row);
    }
  }
  if (misplaced.empty()) return;
  std::vector<int64_t> sliced;
  std::ranges::copy_if(misplaced, std::back_inserter(sliced), [&](int64_t row) { return is_sliced(row); });
  bring_home(leader, sliced);
  has_used_home_ = true;
  slice(leader, misplaced, [&](std::size_t tensor, int64_t row) {
    return reinterpret_cast<const std::byte*>(span_of_rows(*tensors_[tensor], row).first);
  });
}

bool CacheLayer::slice_whole_rows(Leader& leader, std::span<const Piece> pieces) {
  std::array<std::vector<int64_t>, 2> rows;
  std::array<std::vector<const std::byte*>, 2> sources;
  for (const auto& [tensor, part, data] : pieces) {
    const auto [first, count] = rows_in(tensor->tensor(), part);
    if (span_of_rows(*tensor, first, count) != part) return false;
    const std::size_t which = tensor == tensors_[0] ? 0 : 1;
    for (int64_t i = 0; i < count; ++i) {
      rows[which].push_back(first + i);
      sources[which].push_back(data + i * row_bytes(*tensor));
    }
  }
  const std::span positions = tensors_[0]->cells->positions();
  const auto is_known = [&](int64_t row) { return row < std::ssize(positions) && positions[row] != Cells::kUnknown; };
  if (rows[0] != rows[tensors_.size() - 1] || !std::ranges::all_of(rows[0], is_known)) return false;
  placed_.resize(std::max(placed_.size(), positions.size()), Cells::kUnknown);
  slice(leader, rows[0],
        [&](std::size_t tensor, const int64_t& row) { return sources[tensor][&row - rows[0].data()]; });
  return true;
}

void CacheLayer::slice(Leader& leader, Rows rows,
                       const std::function<const std::byte*(std::size_t, const int64_t&)>& source) {
  std::vector<int64_t> positions;
  std::array<std::vector<std::byte>, 2> bytes;
  for_each_parcel(rows, [&](Rows some) {
    positions.clear();
    for (const int64_t row : some) positions.push_back(tensors_[0]->cells->positions()[row]);
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      bytes[i].clear();
      for (const int64_t& row : some)
        bytes[i].insert(bytes[i].end(), source(i, row), source(i, row) + row_bytes(*tensors_[i]));
    }
    leader.attachment().put(some, positions, bytes[0], bytes[1]);
    leader.give(PutRows{id()});
    note_stored(some, positions);
  });
}

void CacheLayer::note_stored(Rows rows, Rows positions) {
  for (std::size_t i = 0; i < rows.size(); ++i) placed_.at(rows[i]) = static_cast<std::int32_t>(positions[i]);
  if (has_used_home_) release_pages(rows);
}

/// A page goes once all rows on it are sliced.
void CacheLayer::release_pages(Rows rows) const {
  for (const Resident* const tensor : tensors_) {
    const int64_t on_a_page = ::getpagesize() / row_bytes(*tensor) + 1;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      int64_t first = rows[i];
      while (i + 1 < rows.size() && rows[i + 1] == rows[i] + 1) ++i;
      int64_t end = rows[i] + 1;
      for (int64_t step = 0; step < on_a_page; ++step) {
        first -= first > 0 && is_sliced(first - 1) ? 1 : 0;
        end += is_sliced(end) ? 1 : 0;
      }
      Mapping::release(span_of_rows(*tensor, first, end - first));
    }
  }
}

std::vector<int64_t> CacheLayer::sliced_among(RowRange rows) const {
  std::vector<int64_t> sliced;
  for (int64_t row = rows.first; row < std::min(rows.first + rows.count, std::ssize(placed_)); ++row) {
    if (is_sliced(row)) sliced.push_back(row);
  }
  return sliced;
}

void CacheLayer::for_each_parcel(Rows rows, const std::function<void(Rows)>& visit) const {
  const std::size_t most = kParcelBytes / row_bytes(*tensors_[0]) + 1;
  for (; !rows.empty(); rows = rows.subspan(std::min(most, rows.size())))
    visit(rows.first(std::min(most, rows.size())));
}

void CacheLayer::fetch(Leader& leader, Rows rows, bool drops, const RowVisitor& visit) const {
  for_each_parcel(rows, [&](Rows some) {
    leader.attachment().put(some);
    const Caches::Rows& fetched = leader.give(GetRows{id(), drops});
    for (Resident* const tensor : tensors_) {
      const std::uint8_t* const bytes = (tensor == tensors_[0] ? fetched.keys : fetched.values).data();
      for (std::size_t i = 0; i < some.size(); ++i)
        visit(*tensor, span_of_rows(*tensor, some[i]), bytes + i * row_bytes(*tensor));
    }
  });
}

void CacheLayer::read(Leader& leader, std::span<const Piece> pieces) const {
  const auto fill = [](const Piece& piece, Span row, const std::uint8_t* bytes) {
    const Address first = std::max(row.first, piece.part.first);
    std::memcpy(piece.data + (first - piece.part.first), bytes + (first - row.first),
                std::min(row.end(), piece.part.end()) - first);
  };
  std::vector<int64_t> sliced;
  std::vector<std::pair<Address, const Piece*>> waiting;  // For each of those, by the address of its home.
  for (const Piece& piece : pieces) {
    const auto [first, count] = rows_in(piece.tensor->tensor(), piece.part);
    for (int64_t row = first; row < first + count; ++row) {
      const Span home = span_of_rows(*piece.tensor, row);
      if (is_sliced(row)) {
        sliced.push_back(row);
        waiting.emplace_back(home.first, &piece);
      } else {
        fill(piece, home, reinterpret_cast<const std::uint8_t*>(home.first));
      }
    }
  }
  std::ranges::sort(waiting);
  std::ranges::sort(sliced);
  sliced.erase(std::ranges::unique(sliced).begin(), sliced.end());
  fetch(leader, sliced, /*drops=*/false, [&](Resident& /*tensor*/, Span row, const std::uint8_t* bytes) {
    for (const auto& each : std::ranges::equal_range(waiting, row.first, {}, [](const auto& one) { return one.first; }))
      fill(*each.second, row, bytes);
  });
}

void CacheLayer::bring_home(Leader& leader, Rows rows) {
  fetch(leader, rows, /*drops=*/true, [](Resident& tensor, Span row, const std::uint8_t* bytes) {
    std::memcpy(reinterpret_cast<void*>(row.first), bytes, row.bytes);
    tensor.note_change(row);
  });
  for (const int64_t row : rows) placed_[row] = Cells::kUnknown;
}

void CacheLayer::bring_all_home(Leader& leader) {
  bring_home(leader, RowRange{0, std::ssize(placed_)});
  empty(leader);
}

void CacheLayer::empty(Leader& leader) {
  if (!std::exchange(placed_, {}).empty()) leader.give(shape_);
}

}  // namespace symfuse::llama
