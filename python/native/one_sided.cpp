// Symmetric arrays, and the calls that address them on another PE.

#include "array.h"
#include "team.h"

namespace symfuse::python {

/// It lives for as long as any array views it.
struct Allocation {
  Allocation(std::shared_ptr<Job> job, std::shared_ptr<void> array, SymmetricSpan<std::byte> bytes)
      : job(std::move(job)), array(std::move(array)), bytes(bytes) {}
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { job->allocations.erase(bytes.data()); }

  std::shared_ptr<Job> job;
  std::shared_ptr<void> array;
  SymmetricSpan<std::byte> bytes;
};

namespace {

/// Calls `visit` with a zero of the C++ type.
template <class Visit>
auto with_type(DType type, const Visit& visit) {
  switch (type) {
    case DType::kFloat32:
      return visit(float{});
    case DType::kFloat16:
      return visit(Float16{});
    case DType::kBFloat16:
      return visit(BFloat16{});
    case DType::kFloat64:
      return visit(double{});
    case DType::kInt8:
      return visit(std::int8_t{});
    case DType::kUInt8:
      return visit(std::uint8_t{});
    case DType::kInt16:
      return visit(std::int16_t{});
    case DType::kUInt16:
      return visit(std::uint16_t{});
    case DType::kInt32:
      return visit(std::int32_t{});
    case DType::kUInt32:
      return visit(std::uint32_t{});
    case DType::kInt64:
      return visit(std::int64_t{});
    default:
      return visit(std::uint64_t{});
  }
}

nb::object view_of(const std::shared_ptr<Allocation>& allocation, void* data, int64_t bytes) {
  using Holder = std::shared_ptr<Allocation>;
  const nb::capsule owner(new Holder(allocation), [](void* holder) noexcept { delete static_cast<Holder*>(holder); });
  return wrap(data, bytes, allocation->bytes.device(), owner);
}

nb::object alloc(const TeamHandle& self, nb::handle count, nb::handle row_shape, nb::handle type, nb::handle gpu) {
  const std::vector<int64_t> row = integers("shape", row_shape);
  const AllocOptions options{.device = gpu.is_none() ? Device() : Device::cuda(integer<int>("the GPU", gpu)),
                             .row_shape = row};
  const int64_t elements = integer("the number of elements", count);
  const auto allocation = with_type(dtype("dtype", type), [&]<class T>(T /*zero*/) {
    const auto array = std::make_shared<Symmetric<T>>(unlocked([&] { return self.team.alloc<T>(elements, options); }));
    return std::make_shared<Allocation>(self.job, array, array->template as<std::byte>());
  });
  self.job->allocations[allocation->bytes.data()] = allocation;
  return view_of(allocation, allocation->bytes.data(), allocation->bytes.size());
}

/// An array, or a view of one, that came from `alloc`.
class Remote : public Array {
 public:
  Remote(const TeamHandle& self, const char* name, nb::handle array) : Array(name, array, kWeight) {
    if (count() == 0) return;
    const auto* first = static_cast<const std::byte*>(view().data());
    if (const auto above = self.job->allocations.upper_bound(first); above != self.job->allocations.begin()) {
      allocation_ = std::prev(above)->second.lock();
      offset_ = first - allocation_->bytes.data();
    }
    if (!allocation_ || offset_ >= allocation_->bytes.size()) {
      throw BadArgument("{} is not symmetric: expected an array from this job's alloc, or a view of one", name);
    }
  }

  const std::shared_ptr<Allocation>& allocation() const { return allocation_; }

  /// `count` elements, from the one that lies `first` elements after this view's first.
  SymmetricSpan<std::byte> part(int64_t first, int64_t count) const {
    const int64_t size = size_of(view().dtype());
    return allocation_ ? allocation_->bytes.slice(offset_ + first * size, count * size) : SymmetricSpan<std::byte>();
  }

  template <class T>
  SymmetricSpan<T> word() const {
    if (count() != 1) throw BadArgument("{} has {} elements, expected one, as in array[i : i + 1]", name(), count());
    if (offset_ % sizeof(T) != 0) throw BadArgument("{} is not aligned to {} bytes", name(), sizeof(T));
    return part(0, 1).as<T>();
  }

  /// Calls `visit` with each contiguous run, in order, and the part of `local` that corresponds to it.
  template <class Visit>
  void for_each_run(std::span<std::byte> local, const Visit& visit) const {
    if (is_contiguous()) return visit(part(0, count()), local);
    int outer = view().rank();
    int64_t run = 1;
    while (view().size(outer - 1) == 1 || view().stride(outer - 1) == run) run *= view().size(--outer);
    const int64_t run_bytes = run * size_of(view().dtype());
    for (int64_t index = 0, runs = count() / run; index < runs; ++index) {
      int64_t first = 0;
      for (int64_t axis = outer - 1, rest = index; axis >= 0; rest /= view().size(axis--)) {
        first += rest % view().size(axis) * view().stride(axis);
      }
      visit(part(first, run), local.subspan(index * run_bytes, run_bytes));
    }
  }

 private:
  std::shared_ptr<Allocation> allocation_;
  int64_t offset_ = 0;
};

void check_alike(const Array& dest, const Array& source) {
  if (dest.count() == source.count() && dest.view().dtype() == source.view().dtype()) return;
  throw BadArgument("dest has {} {} elements and source has {} {}, expected the same", dest.count(),
                    name_of(dest.view().dtype()), source.count(), name_of(source.view().dtype()));
}

void check_reachable(const Remote& remote, const Array& local) {
  if (remote.view().device().is_cpu() && !local.view().device().is_cpu()) {
    throw BadArgument("{} is on a GPU, so {} must be too", local.name(), remote.name());
  }
}

/// A strided transfer moves run by run. Within one PE, an earlier run could overwrite what a later one reads.
void separate(const TeamHandle& self, int pe, const Remote& remote, Array& local) {
  if (pe == self.team.pe() && !remote.is_contiguous()) local.take_copy();
}

void put(const TeamHandle& self, nb::handle dest, nb::handle source, nb::handle pe, bool async) {
  const int target = integer<int>("pe", pe);
  const Remote remote(self, "dest", dest);
  Array local("source", source);
  check_alike(remote, local);
  check_reachable(remote, local);
  separate(self, target, remote, local);
  const TransferOptions options{.stream = remote.stream()};
  unlocked([&, bytes = local.bytes()] {
    remote.for_each_run(bytes, [&](const SymmetricSpan<std::byte>& run, std::span<std::byte> part) {
      async ? self.team.put_async(run, part, target, options) : self.team.put(run, part, target, options);
    });
  });
  if (async) self.loans->add(local.object());
}

void get(const TeamHandle& self, nb::handle dest, nb::handle source, nb::handle pe, bool async) {
  const int target = integer<int>("pe", pe);
  const Remote remote(self, "source", source);
  Array local("dest", dest, Array::kOutput);
  check_alike(local, remote);
  check_reachable(remote, local);
  separate(self, target, remote, local);
  const TransferOptions options{.stream = remote.stream()};
  const std::span<std::byte> bytes = local.bytes();
  async = async && local.object().is(dest);  // A copy has to be carried back now.
  unlocked([&] {
    remote.for_each_run(bytes, [&](const SymmetricSpan<std::byte>& run, std::span<std::byte> part) {
      async ? self.team.get_async(part, run, target, options) : self.team.get(part, run, target, options);
    });
  });
  local.finish();
  if (async) self.loans->add(dest);
}

/// With a `dest`, after a put to it.
void signal(const TeamHandle& self, nb::handle dest, nb::handle source, nb::handle flag, nb::handle value,
            nb::handle op, nb::handle pe) {
  const Remote remote(self, "flag", flag);
  const DType type = remote.view().dtype();
  if (type != DType::kUInt64 && type != DType::kInt64) {
    throw BadArgument("flag is {}, expected int64 or uint64", name_of(type));
  }
  const SymmetricSpan<std::uint64_t> word = remote.word<std::uint64_t>();
  const auto bits = type == DType::kInt64 ? integer("value", value) : integer<std::uint64_t>("value", value);
  const auto update = choice<SignalOp>("op", op, {"set", "add"});
  const int target = integer<int>("pe", pe);
  if (!dest.is_none() || !source.is_none()) put(self, dest, source, pe, false);
  unlocked([&] { self.team.signal(word, bits, update, target); });
}

enum class Atomic { kFetch, kSwap, kCompareSwap, kAdd, kAnd, kOr, kXor };

template <AtomicValue T>
T apply(const Team& team, Atomic op, const SymmetricSpan<T>& word, T value, T expected, int pe) {
  if constexpr (AtomicInteger<T>) {
    if (op == Atomic::kCompareSwap) return team.atomic_compare_swap(word, expected, value, pe);
    if (op == Atomic::kAdd) return team.atomic_add(word, value, pe);
    if (op == Atomic::kAnd) return team.atomic_and(word, value, pe);
    if (op == Atomic::kOr) return team.atomic_or(word, value, pe);
    if (op == Atomic::kXor) return team.atomic_xor(word, value, pe);
  }
  return op == Atomic::kSwap ? team.atomic_swap(word, value, pe) : team.atomic_fetch(word, pe);
}

template <AtomicValue T>
T scalar(std::string_view name, nb::handle value) {
  if constexpr (AtomicInteger<T>) {
    return integer<T>(name, value);
  } else {
    return static_cast<T>(real(name, value));
  }
}

[[noreturn]] void reject_type(const Remote& word) {
  throw BadArgument("{} is {}, expected an integer of 32 or 64 bits", word.name(), name_of(word.view().dtype()));
}

nb::object atomic(const TeamHandle& self, nb::handle name, nb::handle word, nb::handle value, nb::handle expected,
                  nb::handle pe) {
  const auto op = choice<Atomic>("op", name, {"fetch", "swap", "compare_swap", "add", "and", "or", "xor"});
  const int target = integer<int>("pe", pe);
  const Remote remote(self, "word", word);
  return with_type(remote.view().dtype(), [&]<class T>(T /*zero*/) -> nb::object {
    if constexpr (AtomicValue<T>) {
      if (!AtomicInteger<T> && op != Atomic::kFetch && op != Atomic::kSwap) reject_type(remote);
      const SymmetricSpan<T> span = remote.word<T>();
      const T operand = scalar<T>("value", value);
      const T old = scalar<T>("expected", expected);
      return nb::cast(unlocked([&] { return apply(self.team, op, span, operand, old, target); }));
    }
    reject_type(remote);
  });
}

nb::object watch(const TeamHandle& self, nb::handle flag, nb::handle compare, nb::handle value, nb::handle timeout,
                 bool wait) {
  const auto relation = choice<Compare>("compare", compare, {"==", "!=", "<", "<=", ">", ">="});
  const WaitOptions options{.timeout = unless_none(seconds, "timeout", timeout)};
  const Remote remote(self, "flag", flag);
  return with_type(remote.view().dtype(), [&]<class T>(T /*zero*/) -> nb::object {
    if constexpr (AtomicInteger<T>) {
      const SymmetricSpan<T> span = remote.word<T>();
      const T bound = integer<T>("value", value);
      if (!wait) return nb::cast(self.team.test(span, relation, bound));
      return nb::cast(unlocked([&] { return self.team.wait_until(span, relation, bound, options); }));
    }
    reject_type(remote);
  });
}

void fence(const TeamHandle& self) {
  unlocked([&] { self.team.fence(); });
}

void quiet(const TeamHandle& self) { self.loans->quiet(self.team); }

nb::object peer_bytes(const TeamHandle& self, nb::handle array, nb::handle pe) {
  const Remote remote(self, "array", array);
  if (!remote.is_contiguous()) throw BadArgument("array is not contiguous; slice the peer's whole array instead");
  const SymmetricSpan<std::byte> span = remote.part(0, remote.count());
  std::byte* const data = self.team.peer_pointer(span, integer<int>("pe", pe));
  return data != nullptr ? view_of(remote.allocation(), data, span.size()) : nb::none();
}

}  // namespace

void bind_one_sided(nb::module_& module) {
  define(module, "alloc", alloc);
  define(module, "put", put);
  define(module, "get", get);
  define(module, "signal", signal);
  define(module, "atomic", atomic);
  define(module, "watch", watch);
  define(module, "fence", fence);
  define(module, "quiet", quiet);
  define(module, "peer_bytes", peer_bytes);
}

}  // namespace symfuse::python
