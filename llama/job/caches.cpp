#include "job/caches.h"

#include <symfuse/attention.h>

#include "job/arrays.h"

namespace symfuse::llama {
namespace {

AttentionOptions options_of(const Queries& queries) {
  AttentionOptions options{.causal = false, .scale = queries.scale};
  if (queries.soft_cap != 0) options.soft_cap = queries.soft_cap;
  if (const Array& sinks = queries.sinks; sinks.data != 0)
    options.sinks = {reinterpret_cast<const float*>(sinks.data), {sinks.sizes[0]}};
  return options;
}

/// Views of `rows`, which first get room for `count`.
std::pair<TensorView, TensorView> views_of(Caches::Rows& rows, int64_t count, const KvCacheConfig& config) {
  const auto view = [&](std::vector<std::uint8_t>& bytes, KvType type, int64_t size) {
    bytes.resize(count * config.kv_heads * bytes_of(type, size));
    return TensorView(bytes.data(), {count, config.kv_heads, bytes_of(type, size)});
  };
  return {view(rows.keys, config.key_type, config.key_size),
          config.latent ? TensorView() : view(rows.values, *config.value_type, *config.value_size)};
}

}  // namespace

void Caches::make(const MakeCache& order) {
  const KvCacheConfig config{.capacity = order.rows,
                             .kv_heads = order.heads,
                             .key_size = order.key_size,
                             .value_size = order.value_size,
                             .key_type = order.key_type,
                             .value_type = order.value_type,
                             .latent = order.latent,
                             .name = order.name.data()};
  caches_.insert_or_assign(order.id, KvCache(world_, config));
}

void Caches::put(const PutRows& order, Attachment& attachment) {
  KvCache& cache = caches_.at(order.cache);
  std::vector<int64_t> rows;
  std::vector<int64_t> positions;
  attachment.take(rows, positions, rows_.keys, rows_.values);
  const auto [k, v] = views_of(rows_, std::ssize(rows), cache.config());
  cache.write(rows, positions, k, v);
}

const Caches::Rows& Caches::get(const GetRows& order, Attachment& attachment) {
  KvCache& cache = caches_.at(order.cache);
  std::vector<int64_t> rows;
  attachment.take(rows);
  const auto [k, v] = views_of(rows_, std::ssize(rows), cache.config());
  cache.read(k, v, rows);
  if (order.drops) cache.drop(rows);
  return rows_;
}

void Caches::take_accesses(int count, Attachment& attachment) {
  if (std::ssize(accesses_) < count) accesses_.resize(count);
  for (CacheAccess& access : std::span(accesses_).first(count)) access.take_from(attachment);
}

void Caches::run(const Store& step) {
  KvCache& cache = caches_.at(step.cache);
  const auto by_head = [heads = cache.config().kv_heads](const Array& rows) {
    if (rows.data == 0) return ConstTensorView();
    const int64_t size = rows.sizes[0] / heads;
    return ConstTensorView(reinterpret_cast<const void*>(rows.data), rows.type, {rows.sizes[1], heads, size},
                           {rows.strides[1] / size_of(rows.type), size, 1});
  };
  const CacheAccess& access = accesses_.at(step.access);
  cache.write(access.written, access.positions, by_head(step.k), by_head(step.v));
}

void Caches::run(const Attend& step) {
  const KvCache& cache = caches_.at(step.cache);
  CacheAccess& access = accesses_.at(step.access);
  if (step.queries.mask.data != 0) access.gather_mask(step.queries.mask);

  const ConstTensorView q = view_of(step.queries.q);
  const int64_t tokens = q.size(0) * q.size(2);
  AttentionOptions options = options_of(step.queries);
  options.causal = access.mask.empty();
  if (!options.causal) options.mask = {access.mask.data(), DType::kFloat16, {tokens, access.longest()}};
  cache.attend({reinterpret_cast<float*>(step.queries.out), {tokens, q.size(1), *cache.config().value_size}},
               {q.data(), q.dtype(), {tokens, q.size(1), q.size(3)}, {q.stride(q.size(2) > 1 ? 2 : 0), q.stride(1), 1}},
               access.sequences(), options);
}

void Caches::run(const AttendArrays& step) const {
  const auto [size, tokens, heads, slices] = step.queries.q.sizes;
  const int64_t width = step.v.sizes[0];
  const TensorView out(reinterpret_cast<float*>(step.queries.out), {slices, heads, tokens, width},
                       {tokens * heads * width, width, heads * width, 1});
  AttentionOptions options = options_of(step.queries);
  options.mask = view_of(step.queries.mask);
  attention(world_, out, view_of(step.queries.q), view_of(step.k), view_of(step.v), options);
}

}  // namespace symfuse::llama
