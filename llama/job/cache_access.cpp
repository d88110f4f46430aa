#include "job/cache_access.h"

#include <algorithm>
#include <numeric>

namespace symfuse::llama {

int64_t CacheAccess::longest() const { return texts.empty() ? 0 : std::ranges::max(texts, {}, &Text::entries).entries; }

void CacheAccess::gather_mask(const Array& columns) {
  const int64_t width = longest();
  mask.resize(columns.rows() * width);
  int64_t token = 0;
  const Run* first_run = runs.data();
  for (const Text& text : texts) {
    for (const int64_t end = token + text.queries; token < end; ++token) {
      std::uint16_t* out = mask.data() + token * width;
      for (const Run& run : std::span(first_run, text.runs))
        out = std::copy_n(mask_row(columns, token) + run.column, run.count, out);
      std::fill_n(out, width - text.entries, 0);  // The PEs may compare it.
    }
    first_run += text.runs;
  }
}

void CacheAccess::take_from(Attachment& attachment) {
  attachment.take(written, positions, texts, runs, mask);
  int64_t listed = 0;
  for (const Text& text : texts) listed += text.runs > 1 ? text.entries : 0;
  listed_cells_.resize(listed);

  sequences_.clear();
  const Run* run = runs.data();
  int64_t* cells = listed_cells_.data();
  for (const Text& text : texts) {
    if (text.runs <= 1) {
      sequences_.push_back({text.queries, RowRange{text.runs > 0 ? run++->cell : 0, text.entries}});
      continue;
    }
    sequences_.push_back({text.queries, std::span<const int64_t>(cells, text.entries)});
    for (const Run* const end = run + text.runs; run < end; cells += run++->count)
      std::iota(cells, cells + run->count, run->cell);
  }
}

}  // namespace symfuse::llama
