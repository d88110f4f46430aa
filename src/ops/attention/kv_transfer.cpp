#include "ops/attention/kv_transfer.h"

#include <cstring>
#include <numeric>

#include "base/tensors.h"
#include "kernels/cpu/isa.h"
#include "ops/attention/rounds.h"
#include "ops/slicing/lanes.h"

namespace symfuse::detail {
namespace {

template <class Void>
auto* entry_of(const BasicTensorView<Void>& array, int64_t index, int64_t head) {
  return row_of(array, index) + head * array.stride(1) * size_of(array.dtype());
}

bool is_stored_as_it_is(DType type, const KvFormat& format) {
  return type == DType::kUInt8 || kv_type_of(type) == format.type;
}

/// Calls `visit(index, head, slot, floats)` for each of this PE's slots of `rows`, with room for a row of floats.
template <class Visit>
void for_each_slot(Collective& call, const KvStore& store, Indices rows, Visit visit) {
  const Range heads = store.heads();
  const auto work = [&](Range some, std::byte* scratch) {
    const Traced traced(call.tracer(), Activity::kTransfer, "cache rows");
    for (int64_t item = some.first; item < some.end(); ++item) {
      const int64_t head = heads.first + item / rows.size();
      const int64_t index = item % rows.size();
      if (std::byte* const slot = store.slot(head, rows[index]))
        visit(index, head, slot, reinterpret_cast<float*>(scratch));
    }
  };
  call.job().pool().parallel_ranges(heads.count * rows.size(), 16 * kKiB / store.slot_bytes(), work);
}

/// A round of `read_slots`. Its slots are sorted by owner, so that each PE's lie together in the workspace.
class SlotGathering {
 public:
  /// Where each owner's slots begin, and where each slot is.
  struct Buffers {
    std::vector<int64_t> starts;
    std::vector<int64_t> places;
  };

  SlotGathering(Collective& call, const KvStore& store, Indices rows, Range some, int64_t heads, Address buffer)
      : call_(call),
        store_(store),
        rows_(rows),
        some_(some),
        heads_(heads),
        lanes_(Circle::group(call, call.size()), Channel::kSent, buffer, 0, store.measures_offset()) {}

  void run(FunctionRef<void(int64_t index, int64_t head, const std::byte* slot, float* floats)> deliver) {
    sort_by_owner();
    const int me = call_.rank();
    for_each([&](int64_t index, int64_t head, int64_t place, float* /*floats*/) {
      if (store_.owner(head, rows_[index]) == me)
        std::memcpy(lanes_.own_row(place), store_.slot(head, rows_[index]), store_.measures_offset());
    });
    const Circle team = Circle::group(call_, call_.size());
    team.for_each_other([&](int reader) { lanes_.offer(reader, {starts_[me], starts_[me + 1] - starts_[me]}); });
    team.await(Channel::kSent);
    for_each([&](int64_t index, int64_t head, int64_t place, float* floats) {
      deliver(index, head, lanes_.row_from(store_.owner(head, rows_[index]), place), floats);
    });
  }

 private:
  void sort_by_owner() {
    const auto owner = [&](int64_t item) { return store_.owner(item % heads_, rows_[some_.first + item / heads_]); };
    starts_.assign(call_.size() + 2, 0);
    places_.resize(some_.count * heads_);
    for (int64_t item = 0; item < std::ssize(places_); ++item) ++starts_[owner(item) + 2];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int64_t item = 0; item < std::ssize(places_); ++item) places_[item] = starts_[owner(item) + 1]++;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    const auto work = [&](Range items, std::byte* scratch) {
      for (int64_t item = items.first; item < items.end(); ++item)
        visit(some_.first + item / heads_, item % heads_, places_[item], reinterpret_cast<float*>(scratch));
    };
    call_.job().pool().parallel_ranges(std::ssize(places_), 16 * kKiB / store_.slot_bytes(), work);
  }

  Collective& call_;
  const KvStore& store_;
  const Indices rows_;
  const Range some_;
  const int64_t heads_;
  const Lanes lanes_;
  std::vector<int64_t>& starts_ = call_.state<Buffers>().starts;
  std::vector<int64_t>& places_ = call_.state<Buffers>().places;
};

}  // namespace

void write_slots(Collective& call, const KvStore& store, Indices rows, const KvArrays<ConstTensorView>& arrays) {
  const KernelTable& table = call.job().kernels();
  for_each_slot(call, store, rows, [&](int64_t index, int64_t head, std::byte* slot, float* floats) {
    const auto put = [&](std::byte* to, const KvFormat& format, const ConstTensorView& array) {
      const std::byte* const from = entry_of(array, index, head);
      if (is_stored_as_it_is(array.dtype(), format)) return void(std::memcpy(to, from, format.bytes()));
      kernels_for(table, array.dtype()).widen(floats, from, format.size);
      format.narrow(table, to, floats);
    };
    std::byte* const value = slot + store.value_offset();
    put(slot, arrays.format.keys, arrays.k);
    if (value != slot) put(value, arrays.format.values, arrays.v);
    Measures measures{};
    arrays.format.measure(table, &measures.key_length, &measures.value_peak, &slot, &value, 1);
    std::memcpy(slot + store.measures_offset(), &measures, sizeof measures);
  });
}

void read_slots(Collective& call, const KvStore& store, Indices rows, const KvArrays<TensorView>& arrays) {
  const KernelTable& table = call.job().kernels();
  const auto deliver = [&](int64_t index, int64_t head, const std::byte* slot, float* floats) {
    const auto get = [&](const TensorView& array, const KvFormat& format, const std::byte* from) {
      std::byte* const to = entry_of(array, index, head);
      if (is_stored_as_it_is(array.dtype(), format)) return void(std::memcpy(to, from, format.bytes()));
      format.kernels(table).widen(floats, from, format.size);
      kernels_for(table, array.dtype()).narrow(to, floats, format.size);
    };
    get(arrays.k, arrays.format.keys, slot);
    if (store.value_offset() > 0) get(arrays.v, arrays.format.values, slot + store.value_offset());
  };
  if (call.size() == 1 || rows.size() == 0) return for_each_slot(call, store, rows, deliver);

  const int64_t heads = arrays.k.size(1);
  run_in_rounds(call, rows.size(), heads * store.measures_offset(), [&](Range some, Address buffer) {
    SlotGathering(call, store, rows, some, heads, buffer).run(deliver);
  });
}

void copy_slots(Collective& call, const KvStore& store, Indices to, Indices from) {
  for_each_slot(call, store, to, [&](int64_t index, int64_t head, std::byte* slot, float* /*floats*/) {
    std::memcpy(slot, store.slot(head, from[index]), store.slot_bytes());
  });
}

}  // namespace symfuse::detail
