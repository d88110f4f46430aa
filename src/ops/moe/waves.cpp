#include "ops/moe/waves.h"

#include <algorithm>
#include <numeric>

namespace symfuse::detail {

void Waves::clear(int64_t most_rows) {
  const auto make_room = [&](auto&... lists) { ((lists.clear(), lists.reserve(most_rows + 1)), ...); };
  make_room(requests_, tokens_, scales_, factors_, origins_, blocks_, starts_);
}

void Waves::sort(int64_t experts, const RowEncoder& encoder) {
  first_row_.assign(experts + 1, 0);
  for (const Exchange::Request& request : requests_) ++first_row_[request.local_expert + 1];
  std::partial_sum(first_row_.begin(), first_row_.end(), first_row_.begin());
  next_row_ = first_row_;
  type_ = encoder.type();
  tokens_.resize(rows());
  scales_.resize(rows());
  factors_.resize(rows());
  origins_.resize(rows());
  for (const Exchange::Request& request : requests_) {
    const int64_t row = next_row_[request.local_expert]++;
    tokens_[row] = request.token;
    scales_[row] = encoder.scale_of(request.token);
    factors_[row] = request.factor;
    origins_[row] = request.origin;
  }
}

void Waves::cut(int64_t wanted_rows, int64_t most_rows) {
  const int64_t room = std::min(wanted_rows, most_rows);
  for_each_block(first_row_, std::min(kBlockRows, most_rows), [&](ExpertBlock block) {
    if (starts_.empty() || block.rows.end() - starts_.back().row > room)
      starts_.push_back({std::ssize(blocks_), block.rows.first});
    block.rows.first -= starts_.back().row;
    blocks_.push_back(block);
  });
  starts_.push_back({std::ssize(blocks_), rows()});
}

Waves::Wave Waves::operator[](int64_t index) const {
  const Start start = starts_[index];
  const Start end = starts_[index + 1];
  const auto rows = [&](const auto& all) { return std::span(all).subspan(start.row, end.row - start.row); };
  return {std::span(blocks_).subspan(start.block, end.block - start.block),
          {rows(tokens_), type_, rows(scales_), rows(factors_)},
          rows(origins_)};
}

}  // namespace symfuse::detail
