#pragma once

#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "symfuse/collectives.h"
#include "symfuse/error.h"
#include "symfuse/export.h"
#include "symfuse/symmetric.h"
#include "symfuse/tensor.h"

namespace symfuse {

using Seconds = std::chrono::duration<double>;

enum class Compare { kEqual, kNotEqual, kLess, kLessEqual, kGreater, kGreaterEqual };
enum class SignalOp { kSet, kAdd };

/// `count` blocks of `block` elements. The strides, in elements, lead from one block's start to the next.
struct Strided {
  std::int64_t count = 0;
  std::int64_t block = 1;
  std::int64_t dest_stride = 1;
  std::int64_t source_stride = 1;
};

struct AllocOptions {
  /// A PE uses one GPU: the one that its first call on a GPU names.
  Device device{};
  std::span<const std::int64_t> row_shape{};  ///< As for the collectives.
};

/// With an array on a GPU, the other side of a transfer may be there or on the host.
struct TransferOptions {
  Stream stream{};  ///< The transfer starts after the work that is on it.
};

struct WaitOptions {
  /// Without one the wait has no deadline. A wait that times out throws and leaves the job usable.
  std::optional<Seconds> timeout{};
  /// If it is not empty, the timeout fails the job instead, as in a collective call. The error has these words, and
  /// then "waiting for" and the PEs that are silent.
  std::string_view failure{};
};

struct TeamOptions {
  /// The most symmetric memory that the team's operators use on each PE. By default the parent team's.
  std::optional<std::int64_t> workspace_bytes{};
  /// How long a collective call waits for a silent PE; zero for no limit. By default the parent team's.
  std::optional<Seconds> timeout{};
};

template <class T>
concept AtomicInteger = std::is_integral_v<T> &&(sizeof(T) == 4 || sizeof(T) == 8);
template <class T>
concept AtomicValue = AtomicInteger<T> || std::is_same_v<T, float> || std::is_same_v<T, double>;

namespace detail {

class Group;
enum class AtomicOp { kFetch, kSwap, kCompareSwap, kAdd, kAnd, kOr, kXor };

template <class T>
using Same = std::type_identity_t<T>;
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

/// A comparison with a value, for waits.
struct Condition {
  Compare compare;
  std::uint64_t value;
  int width;
  bool is_signed;
};

}  // namespace detail

/// A group of PEs, numbered from 0. The whole job is a team. Copies of a `Team` are handles to the same one.
///
/// Every PE of the team makes the *collective* calls, in the same order. Bad or unequal arguments throw on all of them
/// and leave the team usable. A lost PE or a missed deadline fails the whole job, and later calls throw.
///
/// *One-sided* calls involve only the caller, and any number of threads may make them at once. Strided transfers,
/// flags and atomics take arrays on the host only.
class SYMFUSE_API Team {
 public:
  int pe() const;
  int size() const;
  /// The number that this team's PE `pe` has in the whole job.
  int job_pe(int pe) const;
  /// The threads that this PE's operators run on, the caller's included.
  int threads() const;
  /// The instruction set of the job's kernels: "portable", "avx2", "avxvnni", "avx512", "avx512bf16", "amx" or "neon".
  /// It is the best that every PE has and allows, so no result depends on which PE computes it.
  std::string_view isa() const;

  Seconds timeout() const;
  /// Sets this PE's deadline for the team's collective calls; zero for none.
  void set_timeout(Seconds timeout) const;

  // Collective calls
  // ---------------------------------------------------------------------------------------------------

  /// `count` zeroed elements on every PE, aligned to 64 bytes. Peers may use them as soon as this returns.
  template <class T>
  Symmetric<T> alloc(std::int64_t count, const AllocOptions& options = {}) const {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= 64);
    return Symmetric<T>(allocate(count, sizeof(T), type_tag<T>(), options));
  }

  /// Completes this PE's transfers, as `quiet` does, and returns when every PE has done so.
  void barrier() const;

  /// PEs with the same `color` form a team, ordered by `key` and then by PE. A negative color joins none.
  std::optional<Team> split(int color, int key = 0, const TeamOptions& options = {}) const;

  // The next six take contiguous arrays of any shape and element type, in ordinary or symmetric memory. `out` and `in`
  // may overlap. Reductions go in PE order, 16-bit floats in fp32, so every PE and every run gets the same bits.

  /// `out` is every PE's `in`, in PE order.
  void all_gather(const TensorView& out, const ConstTensorView& in, const AllGatherOptions& options = {}) const;

  /// Part q of PE p's `in` becomes part p of PE q's `out`.
  void all_to_all(const TensorView& out, const ConstTensorView& in, const AllToAllOptions& options = {}) const;

  void broadcast(const TensorView& data, int root, const BroadcastOptions& options = {}) const;

  /// `out` is this PE's part of the reduction of every PE's `in`.
  void reduce_scatter(const TensorView& out, const ConstTensorView& in, const ReduceScatterOptions& options = {}) const;

  void all_reduce(const TensorView& out, const ConstTensorView& in, const ReduceOptions& options = {}) const;

  /// Only the root's `out` is used.
  void reduce(const TensorView& out, const ConstTensorView& in, int root, const ReduceOptions& options = {}) const;

  /// Takes the place of the collective call named `call`, whose arguments this PE has found to be bad, so that no
  /// peer is left waiting in it. Every PE throws `kInvalidArgument` with `reason`, and the team stays usable.
  [[noreturn]] void refuse(std::string_view call, const std::string& reason) const;

  /// Ends the team; on the team that `init` returned, the job. Arrays stay readable until they are dropped.
  void close() const;

  // One-sided calls
  // ----------------------------------------------------------------------------------------------------

  /// Copies `source` to the start of `dest` on `pe`. On return `source` may be reused; the data arrives by `quiet`.
  template <class T>
  void put(const SymmetricSpan<T>& dest, std::span<const detail::Same<T>> source, int pe,
           const TransferOptions& options = {}) const {
    put_bytes(dest.region_, std::as_bytes(source), pe, Mode::kBlocking, options.stream);
  }

  /// Fills `dest` from the start of `source` on `pe`.
  template <class T>
  void get(std::span<detail::Same<T>> dest, const SymmetricSpan<T>& source, int pe,
           const TransferOptions& options = {}) const {
    get_bytes(std::as_writable_bytes(dest), source.region_, pe, Mode::kBlocking, options.stream);
  }

  /// A `put` that the copy engine carries out while this thread goes on. It borrows `source` until `quiet`.
  template <class T>
  void put_async(const SymmetricSpan<T>& dest, std::span<const detail::Same<T>> source, int pe,
                 const TransferOptions& options = {}) const {
    put_bytes(dest.region_, std::as_bytes(source), pe, Mode::kAsync, options.stream);
  }

  /// A `get` that the copy engine carries out while this thread goes on. It borrows `dest` until `quiet`.
  template <class T>
  void get_async(std::span<detail::Same<T>> dest, const SymmetricSpan<T>& source, int pe,
                 const TransferOptions& options = {}) const {
    get_bytes(std::as_writable_bytes(dest), source.region_, pe, Mode::kAsync, options.stream);
  }

  template <class T>
  void put_strided(const SymmetricSpan<T>& dest, std::span<const detail::Same<T>> source, const Strided& layout,
                   int pe) const {
    put_blocks(dest.region_, std::as_bytes(source), layout, sizeof(T), pe);
  }

  template <class T>
  void get_strided(std::span<detail::Same<T>> dest, const SymmetricSpan<T>& source, const Strided& layout,
                   int pe) const {
    get_blocks(std::as_writable_bytes(dest), source.region_, layout, sizeof(T), pe);
  }

  /// Updates `flag` on `pe`. Release: a wait that sees the update also sees the puts that this PE made to `pe` before.
  void signal(const SymmetricSpan<std::uint64_t>& flag, std::uint64_t value, SignalOp op, int pe) const;

  /// `put`, then `signal`.
  template <class T>
  void put_signal(const SymmetricSpan<T>& dest, std::span<const detail::Same<T>> source,
                  const SymmetricSpan<std::uint64_t>& flag, std::uint64_t value, SignalOp op, int pe,
                  const TransferOptions& options = {}) const {
    put_signal_bytes(dest.region_, std::as_bytes(source), flag.region_, value, op, pe, options.stream);
  }

  /// Puts made before this, queued ones too, reach each PE before puts and atomics made after it.
  void fence() const;

  /// Returns when all of this PE's transfers, on any team, are complete.
  void quiet() const;

  /// Atomics on one element of `pe`. They are sequentially consistent, and return the value that it had.
  template <AtomicValue T>
  T atomic_fetch(const SymmetricSpan<T>& word, int pe) const {
    return atomic(word, detail::AtomicOp::kFetch, T{}, T{}, pe);
  }
  template <AtomicValue T>
  T atomic_swap(const SymmetricSpan<T>& word, detail::Same<T> value, int pe) const {
    return atomic(word, detail::AtomicOp::kSwap, value, T{}, pe);
  }
  template <AtomicInteger T>
  T atomic_compare_swap(const SymmetricSpan<T>& word, detail::Same<T> expected, detail::Same<T> value, int pe) const {
    return atomic(word, detail::AtomicOp::kCompareSwap, value, expected, pe);
  }
  template <AtomicInteger T>
  T atomic_add(const SymmetricSpan<T>& word, detail::Same<T> value, int pe) const {
    return atomic(word, detail::AtomicOp::kAdd, value, T{}, pe);
  }
  template <AtomicInteger T>
  T atomic_and(const SymmetricSpan<T>& word, detail::Same<T> value, int pe) const {
    return atomic(word, detail::AtomicOp::kAnd, value, T{}, pe);
  }
  template <AtomicInteger T>
  T atomic_or(const SymmetricSpan<T>& word, detail::Same<T> value, int pe) const {
    return atomic(word, detail::AtomicOp::kOr, value, T{}, pe);
  }
  template <AtomicInteger T>
  T atomic_xor(const SymmetricSpan<T>& word, detail::Same<T> value, int pe) const {
    return atomic(word, detail::AtomicOp::kXor, value, T{}, pe);
  }

  /// Waits until this PE's `flag` compares so with `value`, and returns what it read. Acquire: pairs with `signal`.
  /// Throws if a PE of the team dies, or leaves without `close`, while the condition is false.
  template <AtomicInteger T>
  T wait_until(const SymmetricSpan<T>& flag, Compare compare, detail::Same<T> value,
               const WaitOptions& options = {}) const {
    return static_cast<T>(wait_for(flag.region_, condition(compare, value), options));
  }

  /// `wait_until` without the wait: whether the condition holds now. It throws for a lost PE in the same way.
  template <AtomicInteger T>
  bool test(const SymmetricSpan<T>& flag, Compare compare, detail::Same<T> value) const {
    return holds(flag.region_, condition(compare, value));
  }

  /// `pe`'s copy of `span`, for plain loads and stores; null if the transport does not map it.
  template <class T>
  T* peer_pointer(const SymmetricSpan<T>& span, int pe) const {
    return static_cast<T*>(mapped(span.region_, pe));
  }

  /// Fails the job: every wait and every later call, on all PEs, throws an error with `reason`. In a forked child it
  /// does nothing.
  void abort(const std::string& reason) const;

 private:
  friend class detail::Group;
  enum class Mode { kBlocking, kAsync };
  using Region = detail::Region;
  using Bytes = std::span<const std::byte>;

  explicit Team(std::shared_ptr<detail::Group> group) : group_(std::move(group)) {}

  template <class T>
  static constexpr std::string_view type_tag() {
    if (std::is_floating_point_v<T>) return "floats";
    if (std::is_integral_v<T>) return std::is_signed_v<T> ? "signed integers" : "unsigned integers";
    return "objects";
  }

  template <class T>
  static detail::Condition condition(Compare compare, T value) {
    return {compare, static_cast<std::uint64_t>(value), sizeof(T), std::is_signed_v<T>};
  }

  template <class T>
  T atomic(const SymmetricSpan<T>& word, detail::AtomicOp op, T value, T expected, int pe) const {
    using Bits = detail::BitsOf<T>;
    return std::bit_cast<T>(static_cast<Bits>(
        atomic_bits(word.region_, op, sizeof(T), std::bit_cast<Bits>(value), std::bit_cast<Bits>(expected), pe)));
  }

  detail::Group& group() const;
  std::shared_ptr<const Region> allocate(std::int64_t count, std::int64_t element_size, std::string_view tag,
                                         const AllocOptions& options) const;
  void put_bytes(const Region& dest, Bytes source, int pe, Mode mode, Stream stream) const;
  void get_bytes(std::span<std::byte> dest, const Region& source, int pe, Mode mode, Stream stream) const;
  void put_blocks(const Region& dest, Bytes source, const Strided& layout, std::int64_t element_size, int pe) const;
  void get_blocks(std::span<std::byte> dest, const Region& source, const Strided& layout, std::int64_t element_size,
                  int pe) const;
  void put_signal_bytes(const Region& dest, Bytes source, const Region& flag, std::uint64_t value, SignalOp op, int pe,
                        Stream stream) const;
  std::uint64_t atomic_bits(const Region& word, detail::AtomicOp op, int width, std::uint64_t value,
                            std::uint64_t expected, int pe) const;
  std::uint64_t wait_for(const Region& flag, const detail::Condition& condition, const WaitOptions& options) const;
  bool holds(const Region& flag, const detail::Condition& condition) const;
  void* mapped(const Region& region, int pe) const;

  std::shared_ptr<detail::Group> group_;
};

}  // namespace symfuse
