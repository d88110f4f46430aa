// Makes a `KvCache`, and checks its calls.

#include "symfuse/kv_cache.h"

#include <algorithm>

#include "base/errors.h"
#include "base/overlap.h"
#include "base/tensors.h"
#include "ops/attention/check.h"
#include "ops/attention/kv_transfer.h"
#include "ops/attention/run.h"
#include "symfuse/limits.h"

namespace symfuse {

using namespace detail;

namespace {

struct KvCacheCount {
  int64_t made = 0;
};

KvFormat check_format(std::string_view name, KvType type, int64_t size) {
  check_head_size(name, size);
  require(!is_quantized(type) || size % 32 == 0, "{} is {}, and {} needs a multiple of 32", name, size, name_of(type));
  return {type, size};
}

/// Also fills in its defaults.
HeadFormat check_config(KvCacheConfig& config) {
  require(config.capacity >= 1 && config.capacity <= kMaxPositions, "capacity is {}, expected 1 to {}", config.capacity,
          kMaxPositions);
  require(config.kv_heads >= 1 && config.kv_heads <= kMaxKvHeads, "kv_heads is {}, expected 1 to {}", config.kv_heads,
          kMaxKvHeads);
  config.value_size = config.value_size.value_or(config.key_size);
  config.value_type = config.value_type.value_or(config.key_type);
  const HeadFormat format{check_format("key_size", config.key_type, config.key_size),
                          check_format("value_size", *config.value_type, *config.value_size)};
  require(!config.latent || (format.values.type == format.keys.type && format.values.size <= format.keys.size),
          "a latent value is the start of its key, so it cannot be {} of {} where the key is {} of {}",
          format.values.size, name_of(format.values.type), format.keys.size, name_of(format.keys.type));
  return format;
}

void check_bounds(std::string_view name, Indices indices, std::string_view limit_name, int64_t limit) {
  require(indices.size() >= 0, "{} has a count of {}", name, indices.size());
  // A run that starts within the limit leaves it at the limit, if at all.
  const auto next = [&](int64_t i) { return indices.is_run() && i == 0 ? limit - indices[0] : i + 1; };
  for (int64_t i = 0; i < indices.size(); i = next(i)) {
    require(indices[i] >= 0 && indices[i] < limit, "{}[{}] is {}, expected 0 to {} ({})", name, i, indices[i],
            limit - 1, limit_name);
  }
}

}  // namespace

struct KvCache::Impl {
  Impl(const Team& team, const KvCacheConfig& config, const HeadFormat& format)
      : team(team),
        config(config),
        format(format),
        store(format, config.latent, ShardMap(config.kv_heads, team.size()), team.pe()) {}

  /// A collective call, on `tokens` rows or queries.
  void run(std::string_view name, int64_t tokens, FunctionRef<void(Collective&, Signature&)> check,
           FunctionRef<void(Collective&)> body, bool may_skip_opening = false) const {
    Collective::run(Group::of(team), name, {traced_name, tokens}, [&](Collective& call) {
      call.open_alike(may_skip_opening, [&](Signature& signature) { check(call, signature.add("cache", number)); });
      body(call);
    });
  }

  /// Checks them, and has the PEs compare them.
  void check_rows(const char* name, Indices rows, Signature& signature) const {
    check_bounds(name, rows, "the cache's capacity", config.capacity);
    signature.add(name, rows.size()).add("their hash", static_cast<int64_t>(hash_of(rows) >> 1));
  }

  void check_filled(std::string_view name, Indices rows) const {
    for (int64_t i = 0; i < rows.size(); ++i)
      require(store.is_filled(rows[i]), "{}[{}] is row {}, which is empty", name, i, rows[i]);
  }

  /// Checks that no row is written twice, or also read.
  void check_distinct(std::string_view name, Indices written, Indices read = {}) {
    sorted.clear();
    for (int64_t i = 0; i < written.size(); ++i) sorted.push_back(written[i]);
    std::ranges::sort(sorted);
    if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end())
      fail(ErrorCode::kInvalidArgument, "{} has row {} twice", name, *twice);
    for (int64_t i = 0; i < read.size(); ++i)
      require(!std::ranges::binary_search(sorted, read[i]), "row {} is both read and written", read[i]);
  }

  void check_arrays(int64_t rows, const ConstTensorView& k, const ConstTensorView& v) const {
    const auto check = [&](std::string_view name, const ConstTensorView& array, const KvFormat& own) {
      check_host_rows(name, array, 3);
      const bool is_raw = array.dtype() == DType::kUInt8;
      require(is_raw || is_compute_float(array.dtype()), "{} is {}, expected fp32, fp16, bf16 or uint8", name,
              name_of(array.dtype()));
      check_shape(name, array, {rows, config.kv_heads, is_raw ? own.bytes() : own.size});
    };
    check("k", k, format.keys);
    require(config.latent != is_given(v), "v is {}, and the cache is {}", is_given(v) ? "given" : "missing",
            config.latent ? "latent" : "not latent");
    if (!config.latent) check("v", v, format.values);
  }

  /// Checks that the rows are filled, and that their positions rise.
  void check_context(std::size_t sequence, Indices rows) const {
    const std::span<const int32_t> positions = store.positions();
    if (rows.is_run() && rows.size() > 0 && rows[0] >= 0 && rows.size() <= std::ssize(positions) - rows[0]) {
      const std::span run = positions.subspan(rows[0], rows.size());
      int32_t falls = 0;  // Without a branch, since this runs for every token and layer.
      for (std::size_t i = 1; i < run.size(); ++i) falls |= run[i] - run[i - 1] - 1;
      if (falls >= 0 && run[0] != KvStore::kEmpty) return;
    }
    require(rows.size() >= 0, "sequence {} has {} rows", sequence, rows.size());
    for (int64_t i = 0, before = KvStore::kEmpty; i < rows.size(); before = positions[rows[i++]]) {
      const int64_t row = rows[i];
      if (row >= 0 && row < std::ssize(positions) && positions[row] > before) continue;
      require(row >= 0 && row < config.capacity, "sequence {}: rows[{}] is {}, expected 0 to {} (the cache's capacity)",
              sequence, i, row, config.capacity - 1);
      require(store.is_filled(row), "sequence {}: rows[{}] is row {}, which is empty", sequence, i, row);
      fail(ErrorCode::kInvalidArgument, "sequence {}: rows[{}] has position {} after {}, and positions must rise",
           sequence, i, positions[row], before);
    }
  }

  const Team team;
  const KvCacheConfig config;
  const HeadFormat format;
  KvStore store;
  int64_t number = 0;  ///< Among the team's, so that PEs which call different ones find out.
  std::string_view traced_name;
  std::vector<int64_t> sorted;
};

KvCache::KvCache(const Team& team, const KvCacheConfig& config) {
  Collective::run(Group::of(team), "KvCache", [&](Collective& call) {
    call.open([&](Signature& signature) {
      KvCacheConfig whole = config;
      const HeadFormat format = check_config(whole);
      impl_ = std::make_shared<Impl>(team, whole, format);
      signature.add("capacity", config.capacity).add("kv_heads", config.kv_heads).add("key_size", format.keys.size);
      signature.add("value_size", format.values.size).add("key_type", name_of(format.keys.type));
      signature.add("value_type", name_of(format.values.type)).add("latent", config.latent ? "true" : "false");
      signature.add("name", config.name);
    });
    impl_->number = call.state<KvCacheCount>().made++;
    impl_->traced_name = call.job().traced_name(config.name);
  });
}

KvCache::Impl& KvCache::impl() const {
  require(impl_ != nullptr, "this KvCache has been moved from");
  return *impl_;
}

const KvCacheConfig& KvCache::config() const { return impl().config; }

std::int64_t KvCache::held_bytes() const { return impl().store.held_bytes(); }

void KvCache::write(Indices rows, Indices positions, const ConstTensorView& k, const ConstTensorView& v) {
  Impl& cache = impl();
  const auto check = [&](Collective& call, Signature& signature) {
    cache.check_rows("rows", rows, signature);
    require(positions.size() == rows.size(), "there are {} positions for {} rows", positions.size(), rows.size());
    check_bounds("positions", positions, "the longest context", kMaxPositions);
    cache.check_arrays(rows.size(), k, v);
    cache.check_distinct("rows", rows);
    cache.store.reserve(rows, [&](int64_t i) { return positions[i]; });
    if (!call.compares()) return;
    ThreadPool& pool = call.job().pool();
    const std::uint64_t values = mix_hash(mix_hash(1, hash_of(pool, k)), is_given(v) ? hash_of(pool, v) : 0);
    signature.add("hash of the positions", static_cast<int64_t>(hash_of(positions) >> 1));
    signature.add("hash of k and v", static_cast<int64_t>(values >> 1));
  };
  const auto place_and_write = [&](Collective& call) {
    for (int64_t i = 0; i < rows.size(); ++i) cache.store.place(rows[i], positions[i]);
    write_slots(call, cache.store, rows, {cache.format, k, v});
  };
  cache.run("KvCache::write", rows.size(), check, place_and_write, /*may_skip_opening=*/true);
}

void KvCache::read(const TensorView& k, const TensorView& v, Indices rows) const {
  const Impl& cache = impl();
  const auto check = [&](Collective& /*call*/, Signature& signature) {
    cache.check_rows("rows", rows, signature);
    cache.check_filled("rows", rows);
    cache.check_arrays(rows.size(), k, v);
    check_apart({{"k", k}, {"v", v}}, {});
  };
  cache.run("KvCache::read", rows.size(), check, [&](Collective& call) {
    read_slots(call, cache.store, rows, {cache.format, k, v});
  });
}

void KvCache::copy(Indices to, Indices from) {
  Impl& cache = impl();
  const auto position = [&](int64_t i) { return int64_t{cache.store.positions()[from[i]]}; };
  const auto check = [&](Collective& /*call*/, Signature& signature) {
    cache.check_rows("to", to, signature);
    cache.check_rows("from", from, signature);
    require(to.size() == from.size(), "it would copy {} rows to {}", from.size(), to.size());
    cache.check_filled("from", from);
    cache.check_distinct("to", to, from);
    cache.store.reserve(to, position);
  };
  cache.run("KvCache::copy", to.size(), check, [&](Collective& call) {
    for (int64_t i = 0; i < to.size(); ++i) cache.store.place(to[i], position(i));
    copy_slots(call, cache.store, to, from);
  });
}

void KvCache::drop(Indices rows) {
  Impl& cache = impl();
  const auto check = [&](Collective& /*call*/, Signature& signature) { cache.check_rows("rows", rows, signature); };
  cache.run("KvCache::drop", rows.size(), check, [&](Collective& /*call*/) {
    for (int64_t i = 0; i < rows.size(); ++i) {
      if (cache.store.is_filled(rows[i])) cache.store.place(rows[i], KvStore::kEmpty);
    }
    if (rows.size() >= kChunk) cache.store.sort_free_slots();
  });
}

void KvCache::attend(const TensorView& out, const ConstTensorView& q, std::span<const Sequence> sequences,
                     const AttentionOptions& options) const {
  const Impl& cache = impl();
  const auto check = [&](Collective& call, Signature& signature) {
    AttentionProblem& problem = call.state<AttentionBuffers>().problem;
    check_host_rows("q", q, 3);
    check_host_rows("out", out, 3);
    check_shape("q", q, {q.size(0), q.size(1), cache.format.keys.size});
    check_shape("out", out, {q.size(0), q.size(1), cache.format.values.size});
    const auto as_batch = [](const auto& view) {
      return std::decay_t<decltype(view)>(view.data(), view.dtype(), {1, view.size(1), view.size(0), view.size(2)},
                                          {0, view.stride(1), view.stride(0), 1});
    };
    problem.rules.format = cache.format;
    problem.q = as_batch(q);
    problem.out = as_batch(out);
    problem.sequences.clear();
    int64_t tokens = 0;
    int64_t longest = 0;
    std::uint64_t hash = 0;
    for (const auto& [queries, rows] : sequences) {
      const std::size_t index = problem.sequences.size();
      require(queries >= 0 && queries <= q.size(0) - tokens,
              "sequence {} has {} queries, and q has {} tokens left for it", index, queries, q.size(0) - tokens);
      cache.check_context(index, rows);
      problem.sequences.push_back({Context(rows, cache.store.positions().data(), queries), {tokens, queries}});
      tokens += queries;
      longest = std::max(longest, rows.size());
      if (call.compares()) hash = mix_hash(mix_hash(hash, queries), hash_of(rows));
    }
    require(tokens == q.size(0), "q has {} tokens, and the sequences have {} queries", q.size(0), tokens);
    check_attention(problem, cache.config.kv_heads, longest, options);
    if (call.compares()) compare_attention(call, signature.add("sequences", std::ssize(sequences)), problem, hash);
  };
  const auto attend = [&](Collective& call) {
    run_attention(call, call.state<AttentionBuffers>(), [&](int64_t head) { return cache.store.rows_of(head); });
  };
  cache.run("attention", q.rank() > 0 ? q.size(0) : 0, check, attend, /*may_skip_opening=*/true);
}

}  // namespace symfuse
