#pragma once

#include <symfuse/kv_cache.h>

#include "job/attachment.h"
#include "job/plan.h"

namespace symfuse::llama {

/// What one batch does with the cells of a KV cache. The layers of a model share it.
struct CacheAccess {
  /// Consecutive tokens of one sequence. Its entries are the cells that any of them sees, by rising position.
  struct Text {
    int64_t queries;
    int64_t entries;
    int64_t runs;
  };

  /// Entries that follow each other both in the cache and among the columns of llama.cpp's mask.
  struct Run {
    int64_t cell;
    int64_t column;
    int64_t count;
  };

  std::vector<int64_t> written;  ///< A cell for each token, or none at all.
  std::vector<int64_t> positions;
  std::vector<Text> texts;
  std::vector<Run> runs;  ///< Text after text.
  /// fp16 [tokens, `longest`]. Without it, a token sees the entries up to its own.
  std::vector<std::uint16_t> mask;

  int64_t longest() const;
  /// Fills `mask` from one of llama.cpp's, which is this PE's own.
  void gather_mask(const Array& columns);

  void put_into(Attachment& attachment) const { attachment.put(written, positions, texts, runs, mask); }
  void take_from(Attachment& attachment);
  /// For `KvCache::attend`, after `take_from`.
  std::span<const Sequence> sequences() const { return sequences_; }

 private:
  std::vector<Sequence> sequences_;
  std::vector<int64_t> listed_cells_;
};

/// A token's row in a mask of llama.cpp's.
inline const std::uint16_t* mask_row(const Array& mask, int64_t token) {
  return reinterpret_cast<const std::uint16_t*>(mask.data + token % mask.sizes[1] * mask.strides[1] +
                                                token / mask.sizes[1] * mask.strides[3]);
}

}  // namespace symfuse::llama
