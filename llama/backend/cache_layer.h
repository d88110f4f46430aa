#pragma once

#include "backend/cells.h"
#include "backend/resident.h"

namespace symfuse::llama {

/// Some bytes of a cache's tensor, and where llama.cpp has them or wants them.
struct Piece {
  Resident* tensor;
  Span part;
  std::byte* data;
};

/// One layer of a KV cache. Each row is either *sliced*, in a `KvCache` on all PEs, or *at home*, in ggml's layout in
/// PE 0's buffer. Rows come home for whatever llama.cpp does to them but write and attend, and are sliced again when
/// attention next sees them. The buffer takes memory only for those at home.
class CacheLayer {
 public:
  /// A latent cache has no `values`.
  CacheLayer(Leader& leader, const MakeCache& shape, Resident& keys, Resident* values);

  Id id() const { return shape_.id; }
  bool has_shape(MakeCache shape, const Resident* values) const;

  /// Slices the rows that the batch which `cells` has arranged will read, each at its position.
  void prepare(Leader& leader, const Cells& cells);
  /// After a replay that has stored rows.
  void note_stored(std::span<const int64_t> rows, std::span<const int64_t> positions);

  /// Fills pieces of the keys and the values, wherever their rows are.
  void read(Leader& leader, std::span<const Piece> pieces) const;
  /// Takes the pieces, if they are the keys and the values of whole rows whose positions are known.
  bool slice_whole_rows(Leader& leader, std::span<const Piece> pieces);
  void bring_home(Leader& leader, RowRange rows) { bring_home(leader, sliced_among(rows)); }
  void bring_all_home(Leader& leader);
  /// Forgets the sliced rows, and frees their memory.
  void empty(Leader& leader);

 private:
  using Rows = std::span<const int64_t>;
  using RowVisitor = std::function<void(Resident& tensor, Span row, const std::uint8_t* bytes)>;

  bool is_sliced(int64_t row) const { return row < std::ssize(placed_) && placed_[row] != Cells::kUnknown; }
  std::vector<int64_t> sliced_among(RowRange rows) const;
  void for_each_parcel(Rows rows, const std::function<void(Rows)>& visit) const;
  void fetch(Leader& leader, Rows rows, bool drops, const RowVisitor& visit) const;
  void bring_home(Leader& leader, Rows rows);
  /// `source(tensor, row)` has the bytes of an element of `rows`, of the keys for 0 and of the values for 1.
  void slice(Leader& leader, Rows rows, const std::function<const std::byte*(std::size_t, const int64_t&)>& source);
  void release_pages(Rows rows) const;

  const MakeCache shape_;
  const std::vector<Resident*> tensors_;  ///< The keys, and the values if there are any.
  std::vector<std::int32_t> placed_;      ///< By row: the position at which it is sliced.
  bool has_used_home_ = false;
};

}  // namespace symfuse::llama
