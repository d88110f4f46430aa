#include "ops/moe/tokens.h"

#include "ops/moe/check.h"

namespace symfuse::detail {

void TokenPool::reserve(int64_t tokens, int64_t slots) {
  most_tokens_ = tokens;
  tokens_.reserve(tokens);
  pooled_ids_.reserve(slots);
  pooled_weights_.reserve(slots);
}

void TokenPool::take_own(Collective& call, const Batch& batch, Range tokens, const RowEncoder& encoder) {
  ids_ = rows_of(batch.expert_ids, tokens);
  weights_ = rows_of(batch.expert_weights, tokens);
  tokens_.resize(tokens.count);
  const int64_t stride = encoder.changes_rows() ? round_up(encoder.bytes(), kCacheLine) : 0;
  encoded_.reserve(most_tokens_ * stride, "quantized tokens");
  const int64_t grain = encoder.changes_rows() ? 16 * kKiB / stride : tokens.count;
  call.job().pool().parallel_ranges(tokens.count, grain, [&](Range some, std::byte* /*scratch*/) {
    for (int64_t i = some.first; i < some.end(); ++i)
      tokens_[i] = encoder.encode(row_of(batch.x, tokens.first + i), encoded_.data() + i * stride);
  });
}

void TokenPool::take_from_group(const SliceExchange& exchange, int64_t round, const Batch& batch, int64_t slots,
                                const RowEncoder& encoder) {
  const int64_t ids_at = round_up(encoder.bytes(), 4);
  exchange.offer_tokens(round, [&](int64_t token, std::byte* place) {
    encoder.encode_into(row_of(batch.x, token), place);
    auto* const ids = reinterpret_cast<std::int32_t*>(place + ids_at);
    auto* const weights = reinterpret_cast<float*>(ids + slots);
    for (int64_t slot = 0; slot < slots; ++slot) {
      const bool is_given = slot < batch.expert_ids.size(1);
      ids[slot] = is_given ? static_cast<std::int32_t>(expert_id(batch.expert_ids, token, slot)) : -1;
      weights[slot] = is_given ? expert_weight(batch.expert_weights, token, slot) : 0;
    }
  });
  exchange.await_tokens(round, tokens_);
  pooled_ids_.clear();
  pooled_weights_.clear();
  for (const std::byte* token : tokens_) {
    const auto* const ids = reinterpret_cast<const std::int32_t*>(token + ids_at);
    const auto* const weights = reinterpret_cast<const float*>(ids + slots);
    pooled_ids_.insert(pooled_ids_.end(), ids, ids + slots);
    pooled_weights_.insert(pooled_weights_.end(), weights, weights + slots);
  }
  ids_ = {pooled_ids_.data(), {std::ssize(tokens_), slots}};
  weights_ = {pooled_weights_.data(), ids_.shape()};
}

}  // namespace symfuse::detail
