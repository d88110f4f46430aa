// Attention, on arrays and on a cache.

#include <deque>

#include "array.h"
#include "team.h"

namespace symfuse::python {
namespace {

struct KvCacheHandle {
  std::shared_ptr<Job> job;
  KvCache cache;
};

/// With its last axis contiguous.
TensorView by_rows(Array& array) {
  const int last = array.view().rank() - 1;
  if (last >= 0 && array.view().size(last) > 1 && array.view().stride(last) != 1) array.take_copy();
  return array.view();
}

/// Keeps the arrays that some `Indices` and options point into.
class HeldArguments {
 public:
  /// From a range's first number and count, or an array of int64.
  Indices indices(const char* name, nb::handle value) {
    if (nb::isinstance<nb::tuple>(value)) return RowRange{integer(name, value[0]), integer(name, value[1])};
    const TensorView list = arrays_.emplace_back(name, value).flat();
    if (list.dtype() != DType::kInt64 || !list.device().is_cpu()) reject(name, value, "integers on the CPU");
    return std::span(static_cast<const int64_t*>(list.data()), list.size(0));
  }

  AttentionOptions options(const nb::tuple& values) {
    const auto view = [&](const char* name, nb::handle value, Array::Role role) {
      return by_rows(arrays_.emplace_back(Array::optional(name, value, role)));
    };
    return {.causal = boolean("causal", values[0]),
            .window = unless_none(integer<int64_t>, "window", values[1]),
            .scale = unless_none(real, "scale", values[2]),
            .soft_cap = unless_none(real, "soft_cap", values[3]),
            .slopes = view("slopes", values[4], Array::kWeight),
            .sinks = view("sinks", values[5], Array::kWeight),
            .mask = view("mask", values[6], Array::kInput)};
  }

 private:
  std::deque<Array> arrays_;
};

/// `out`, or a new array with the shape of `q` but for its last size. The library checks both.
Array result_for(const Array& q, nb::handle out, int64_t size) {
  return q.result(out, q.view().rank() > 0 ? with_last(q.view().shape(), size) : Dims());
}

nb::object attend_arrays(const TeamHandle& team, nb::handle out, nb::handle q, nb::handle k, nb::handle v,
                         const nb::tuple& variants) {
  Array inputs[] = {{"q", q}, {"k", k}, {"v", v}};
  HeldArguments held;
  const AttentionOptions options = held.options(variants);
  Array output = result_for(inputs[0], out, inputs[2].view().rank() == 4 ? inputs[2].view().size(3) : 0);
  const TensorView views[] = {by_rows(output), by_rows(inputs[0]), by_rows(inputs[1]), by_rows(inputs[2])};
  unlocked([&] { attention(team.team, views[0], views[1], views[2], views[3], options); });
  return output.finish();
}

KvType kv_type(std::string_view name, nb::handle value) {
  return choice<KvType>(name, value, {"f32", "f16", "bf16", "q8_0", "q4_0"});
}

KvCacheHandle make_cache(const TeamHandle& team, nb::handle capacity, nb::handle kv_heads, nb::handle key_size,
                         nb::handle value_size, nb::handle key_type, nb::handle value_type, nb::handle latent,
                         nb::handle name) {
  const KvCacheConfig config{.capacity = integer("capacity", capacity),
                             .kv_heads = integer("kv_heads", kv_heads),
                             .key_size = integer("key_size", key_size),
                             .value_size = unless_none(integer<int64_t>, "value_size", value_size),
                             .key_type = kv_type("key_type", key_type),
                             .value_type = unless_none(kv_type, "value_type", value_type),
                             .latent = boolean("latent", latent),
                             .name = text("name", name)};
  return {team.job, unlocked([&] { return KvCache(team.team, config); })};
}

/// The KV heads, and the size and the bytes of a key and of a value.
nb::tuple describe_cache(const KvCacheHandle& self) {
  const KvCacheConfig& config = self.cache.config();
  return nb::make_tuple(config.kv_heads, config.key_size, *config.value_size,
                        bytes_of(config.key_type, config.key_size), bytes_of(*config.value_type, *config.value_size));
}

int64_t held_bytes(const KvCacheHandle& self) { return self.cache.held_bytes(); }

void write_rows(KvCacheHandle& self, nb::handle rows, nb::handle positions, nb::handle k, nb::handle v) {
  HeldArguments held;
  const Indices lists[] = {held.indices("rows", rows), held.indices("positions", positions)};
  Array arrays[] = {{"k", k}, Array::optional("v", v)};
  const TensorView views[] = {by_rows(arrays[0]), by_rows(arrays[1])};
  unlocked([&] { self.cache.write(lists[0], lists[1], views[0], views[1]); });
}

/// Into new arrays.
void read_rows(const KvCacheHandle& self, nb::handle k, nb::handle v, nb::handle rows) {
  HeldArguments held;
  const Indices list = held.indices("rows", rows);
  const Array arrays[] = {{"k", k, Array::kOutput}, Array::optional("v", v, Array::kOutput)};
  unlocked([&] { self.cache.read(arrays[0].view(), arrays[1].view(), list); });
}

void copy_rows(KvCacheHandle& self, nb::handle to, nb::handle from) {
  HeldArguments held;
  const Indices lists[] = {held.indices("to", to), held.indices("rows", from)};
  unlocked([&] { self.cache.copy(lists[0], lists[1]); });
}

void drop_rows(KvCacheHandle& self, nb::handle rows) {
  HeldArguments held;
  const Indices list = held.indices("rows", rows);
  unlocked([&] { self.cache.drop(list); });
}

nb::object attend_cache(const KvCacheHandle& self, nb::handle q, const nb::list& queries, const nb::list& rows,
                        const nb::tuple& variants) {
  Array input("q", q);
  HeldArguments held;
  const AttentionOptions options = held.options(variants);
  std::vector<Sequence> sequences;
  sequences.reserve(rows.size());
  for (std::size_t index = 0; index < rows.size(); ++index)
    sequences.push_back({integer("a sequence's queries", queries[index]), held.indices("rows", rows[index])});
  Array output = result_for(input, nb::none(), *self.cache.config().value_size);
  const TensorView views[] = {by_rows(output), by_rows(input)};
  unlocked([&] { self.cache.attend(views[0], views[1], sequences, options); });
  return output.finish();
}

}  // namespace

void bind_attention(nb::module_& module) {
  const nb::class_<KvCacheHandle> cache(module, "KvCache");
  define(module, "attention", attend_arrays);
  define(module, "make_cache", make_cache);
  define(module, "describe_cache", describe_cache);
  define(module, "held_bytes", held_bytes);
  define(module, "write_rows", write_rows);
  define(module, "read_rows", read_rows);
  define(module, "copy_rows", copy_rows);
  define(module, "drop_rows", drop_rows);
  define(module, "attend_cache", attend_cache);
}

}  // namespace symfuse::python
