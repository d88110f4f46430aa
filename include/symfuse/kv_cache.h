#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "symfuse/attention.h"
#include "symfuse/kv_types.h"

namespace symfuse {

struct KvCacheConfig {
  /// Rows are numbered below this. Memory is taken only as they are written.
  std::int64_t capacity = 0;
  std::int64_t kv_heads = 0;
  std::int64_t key_size = 0;
  /// By default the keys' size.
  std::optional<std::int64_t> value_size{};
  KvType key_type = KvType::kF16;
  /// By default the keys' type.
  std::optional<KvType> value_type{};
  /// Whether a value is the first `value_size` elements of its key. Calls then take an empty view in the place of `v`.
  bool latent = false;
  /// Shown in traces.
  std::string name{};
};

/// One of the sequences in a call of `KvCache::attend`.
struct Sequence {
  /// How many of the call's tokens are its queries. They have the positions of its last rows.
  std::int64_t queries = 0;
  /// The rows that it attends to, in rising order of their positions. Sequences may share rows.
  Indices rows{};
};

/// One layer's keys and values, sliced over a team. A *row* holds one token's keys and values for all KV heads, and the
/// token's position in its sequence. The caller chooses the rows, and their numbers never change a result.
///
/// Every call but `config` and `held_bytes` is collective, with the same arguments on all PEs. A call that is refused
/// changes nothing. Copies of the object share the memory.
class SYMFUSE_API KvCache {
 public:
  KvCache(const Team& team, const KvCacheConfig& config);

  /// Fills or replaces `rows`. `k` and `v` are [rows, kv_heads, size] in fp32, fp16 or bf16, and are rounded to the
  /// cache's type. In uint8 they are [rows, kv_heads, bytes_of(type, size)], and are stored as they are.
  void write(Indices rows, Indices positions, const ConstTensorView& k, const ConstTensorView& v);

  /// The reverse: every PE gets all of `k` and `v`. In fp32 and uint8 nothing is lost.
  void read(const TensorView& k, const TensorView& v, Indices rows) const;

  /// Gives the rows `to` the contents and the positions of the rows `from`. No row is in both.
  void copy(Indices to, Indices from);

  /// Empties `rows`, if they are not empty yet. Later writes use their memory.
  void drop(Indices rows);

  /// `q` is [tokens, heads, key size] and `out` [tokens, heads, value size], with the sequences' queries one after the
  /// other. A mask is [heads, tokens, entries], and a token's row of it follows the `rows` of its own sequence. The
  /// rest is as in `attention`, and so are the bits.
  void attend(const TensorView& out, const ConstTensorView& q, std::span<const Sequence> sequences,
              const AttentionOptions& options = {}) const;
  void attend(const TensorView& out, const ConstTensorView& q, std::initializer_list<Sequence> sequences,
              const AttentionOptions& options = {}) const {
    attend(out, q, std::span(sequences.begin(), sequences.size()), options);
  }

  /// With the defaults filled in.
  const KvCacheConfig& config() const;
  /// The size of this PE's share of the rows that are filled.
  std::int64_t held_bytes() const;

 private:
  struct Impl;
  Impl& impl() const;

  std::shared_ptr<Impl> impl_;
};

}  // namespace symfuse
