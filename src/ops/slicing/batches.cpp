#include "ops/slicing/batches.h"

#include <algorithm>
#include <atomic>

#include "base/tensors.h"

namespace symfuse::detail {

void Batches::learn(const Collective& call, int group_size, bool are_same) {
  group_size_ = group_size;
  are_same_ = are_same && call.size() > 1;
  sizes_.resize(call.size());
  groups_.assign(groups(), {});
  largest_ = {};
  rounds_ = 0;
  for (int rank = 0; rank < call.size(); ++rank) {
    const auto [tokens, slots] = sizes_[rank] = call.payload_as<BatchSize>(rank);
    if (tokens == 0) continue;
    BatchSize& group = groups_[rank / group_size];
    group.tokens = are_same_ ? (rank / group_size < tokens ? tokens : 0) : group.tokens + tokens;
    group.slots = std::max(group.slots, slots);
    largest_ = {std::max(largest_.tokens, tokens), std::max(largest_.slots, slots)};
  }
}

bool Batches::cut_to_fit(int64_t fewest, FunctionRef<bool()> fits) {
  const auto fits_in = [&](int64_t rounds) {
    cut(rounds);
    return fits();
  };
  int64_t most = largest_.tokens;
  if (fits_in(std::min(fewest, most))) return true;
  if (!fits_in(most)) return false;
  while (most - fewest > 1) {  // `most` rounds fit, and `fewest` do not.
    const int64_t middle = fewest + (most - fewest) / 2;
    (fits_in(middle) ? most : fewest) = middle;
  }
  return fits_in(most);
}

Range Batches::in_pool(int rank, int64_t round) const {
  Range place{0, tokens(rank, round).count};
  for (int earlier = rank / group_size_ * group_size_; earlier < rank && !are_same_; ++earlier)
    place.first += tokens(earlier, round).count;
  return place;
}

Range Batches::home(int group, int64_t round) const {
  const int64_t pool = pool_size(group, round);
  return are_same_ ? even_part(pool, groups(), group) : Range{0, pool};
}

void compare_tokens(Collective& call, Signature& signature, bool are_same, const ConstTensorView& x,
                    FunctionRef<std::uint64_t(int64_t)> more) {
  if (!are_same || !call.compares()) return;
  const int64_t bytes = x.size(1) * size_of(x.dtype());
  std::atomic<std::uint64_t> hash = 0;
  call.job().pool().parallel_ranges(x.size(0), 32 * kKiB / bytes, [&](Range tokens, std::byte* /*scratch*/) {
    std::uint64_t sum = 0;
    for (int64_t token = tokens.first; token < tokens.end(); ++token)
      sum += mix_hash(mix_hash(hash_of(std::span(row_of(x, token), bytes)), more(token)), token);
    hash += sum;
  });
  signature.add("same tokens", x.size(0)).add("their hash", static_cast<int64_t>(hash >> 1));
}

}  // namespace symfuse::detail
