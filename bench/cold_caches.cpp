#include "cold_caches.h"

namespace bench {

using symfuse::DType;
using symfuse::RowRange;

ColdCaches::ColdCaches(const symfuse::Team& world, const AttentionShape& shape, symfuse::KvType type, int64_t context)
    : shape_(shape),
      q_(Buffer::random(DType::kFloat32, kMostQueries * shape.heads * shape.key_size, 1)),
      out_(kMostQueries * shape.heads * shape.value_size * 4) {
  // As a server fills them: a batch at a time.
  constexpr int64_t kBatch = 512;
  constexpr int64_t kDifferentRows = 8192;
  const int64_t width = shape.kv_heads * shape.key_size;
  const Buffer values = Buffer::random(DType::kFloat32, (kDifferentRows + 1) * width, 2);
  for (int64_t layer = 0; layer < shape.layers(type, context); ++layer) {
    symfuse::KvCache& cache =
        caches_.emplace_back(world, symfuse::KvCacheConfig{context, shape.kv_heads, shape.key_size, shape.value_size,
                                                           type, type, shape.is_latent()});
    for (int64_t first = 0; first < context; first += kBatch) {
      const RowRange rows{first, std::min(kBatch, context - first)};
      const auto from = [&](int64_t row) {
        return symfuse::ConstTensorView(values.data<float>() + row * width,
                                        {rows.count, shape.kv_heads, shape.key_size});
      };
      const int64_t row = first % kDifferentRows;
      cache.write(rows, rows, from(row), shape.is_latent() ? symfuse::ConstTensorView() : from(row + 1));
    }
  }
}

symfuse::TensorView ColdCaches::attend(int64_t queries, int64_t context, const symfuse::AttentionOptions& options) {
  const symfuse::TensorView out(out_.data<float>(), {queries, shape_.heads, shape_.value_size});
  caches_[next_++ % caches_.size()].attend(out, {q(), {queries, shape_.heads, shape_.key_size}},
                                           {{queries, RowRange{0, context}}}, options);
  return out;
}

}  // namespace bench
