#pragma once

// llama.cpp's KV cache is a table of *cells*, which it fills in the order in which tokens arrive. Our attention sums in
// the order of the positions, so that a result does not depend on the cells, and no graph holds the cells' positions.
// They follow from the masks: a token comes right after the last one that it sees.

#include <ggml.h>

#include <vector>

#include "job/cache_access.h"

namespace symfuse::llama {

/// llama.cpp's mask, and the cell that each of its columns stands for.
struct CellMask {
  Array mask;              ///< fp16 [columns, tokens of a slice, 1, slices].
  Array lists;             ///< int32 [columns, slices], or none. A negative cell is padding.
  int64_t first_cell = 0;  ///< Without lists, the columns are the cells from here on,
  int64_t slice_step = 0;  ///< and from this much further in each slice.

  int64_t cell(int64_t slice, int64_t column) const;
  /// Negative if there is none.
  int64_t column(int64_t slice, int64_t cell) const;
  bool operator==(const CellMask&) const = default;
};

/// The rows of a cache's tensor that `part` of its bytes touches.
RowRange rows_in(const ggml_tensor& cache, Span part);

/// The positions of one KV cache's cells.
class Cells {
 public:
  static constexpr std::int32_t kUnknown = -1;
  static constexpr int64_t kBlock = 256;

  /// Works out what a batch does, and gives a position to each cell that it sees or has `written`. `access` gets no
  /// mask if that is causal, or if the graph `narrows` it further.
  void arrange(CacheAccess& access, const CellMask& mask, std::span<const int64_t> written, bool narrows);

  /// The blocks in which that batch sees cells, and whether it needs a cell's present contents.
  std::span<const int64_t> blocks_seen() const { return blocks_seen_; }
  bool is_read(int64_t cell) const { return read_in_[cell] == batch_; }
  /// They cover those blocks.
  std::span<const std::int32_t> positions() const { return positions_; }

  void forget(int64_t cell);
  void forget_all();

  /// llama.cpp saves and restores `part` of `last_keys` without their positions, and may put them into other
  /// cells. So the process remembers the position of each row that was saved, by a hash of its bytes.
  void note_saved(Span part, const std::byte* data) const;
  void note_restored(Span part, const std::byte* data);

  /// Those of the last layer, where a row depends on all of its context.
  const ggml_tensor* last_keys = nullptr;

 private:
  struct Entry {
    std::int32_t cell;
    std::int32_t column;
  };

  struct Text {
    RowRange tokens;
    RowRange entries;
  };

  void make_room(int64_t cell);
  void add_text(const CellMask& mask, RowRange tokens);
  void number(const Text& text, std::span<const int64_t> written);
  bool sort(const Text& text);
  bool is_causal(const CellMask& mask, const Text& text) const;
  void add_runs(CacheAccess& access, const Text& text);
  std::span<Entry> entries_of(const Text& text) {
    return std::span(entries_).subspan(text.entries.first, text.entries.count);
  }

  std::vector<std::int32_t> positions_;
  std::int32_t next_unused_ = 0;  ///< Beyond every position.
  std::vector<std::uint64_t> read_in_;
  std::uint64_t batch_ = 0;

  // Of the last batch.
  std::vector<Text> texts_;
  std::vector<Entry> entries_;
  std::vector<std::int32_t> plain_columns_;  ///< By token: how many it sees, or -1 if its mask adds to any score.
  std::vector<std::uint16_t> is_seen_;       ///< By column.
  std::vector<int64_t> blocks_seen_;
};

}  // namespace symfuse::llama
