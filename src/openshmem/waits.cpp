// Waits and tests, on one variable or a set of them.

#include <sched.h>

#include <cmath>
#include <random>

#include "openshmem/remote.h"
#include "symfuse/openshmem/shmem/deprecated.h"
#include "symfuse/openshmem/shmem/synchronization.h"

namespace symfuse::openshmem {

void wait_for(const Library& library, detail::FunctionRef<bool()> ready) {
  if (library.port.wait(ready, Seconds(0))) return;
  const std::atomic_ref asleep(library.control(library.pe)->asleep);
  const std::atomic_ref finalizing(library.control(library.pe)->finalizing);
  const auto alone = [&] {
    return library.pes > 1 && library.thread_level != SHMEM_THREAD_MULTIPLE &&
           std::cmp_equal(finalizing.load(), library.pes - 1);
  };
  const Seconds timeout = library.environment.wait_timeout;
  const auto start = std::chrono::steady_clock::now();
  do {
    const Seconds left = timeout - (std::chrono::steady_clock::now() - start);
    if (left.count() <= 0)
      detail::fail(ErrorCode::kTimeout, "timed out after {} s (SYMFUSE_WAIT_TIMEOUT)", timeout.count());
    if (alone() && !ready())
      detail::fail(ErrorCode::kPeerLost, "all other PEs have finalized, so the wait would never end");
    // The wait spins before it sleeps, which covers a store whose sender looked at this word a moment too early.
    asleep.store(1);
    library.port.wait([&] { return ready() || asleep.load() == 0 || alone(); }, left);
  } while (!library.port.wait(ready, Seconds(0)));
}

void give_way() {
  static thread_local unsigned polls = 0;
  if (++polls % 128 == 0) ::sched_yield();
}

namespace {

constexpr std::size_t kNone = SIZE_MAX;
constexpr std::size_t kQuickLooks = 512;

/// An integer type, so that one copy of the code serves all.
struct Format {
  int width;
  bool is_signed;

  template <class T>
  static constexpr Format of() {
    return {sizeof(T), std::is_signed_v<T>};
  }

  /// Element `index` of `array`, as a number with the same order. Acquire: pairs with a signal or a fence.
  std::uint64_t key(const void* array, std::size_t index) const {
    const std::uint64_t bits = width == 8   ? load<std::uint64_t>(array, index)
                               : width == 4 ? load<std::uint32_t>(array, index)
                                            : load<std::uint16_t>(array, index);
    return is_signed ? bits ^ std::uint64_t{1} << (8 * width - 1) : bits;
  }

 private:
  template <class Word>
  static Word load(const void* array, std::size_t index) {
    return __atomic_load_n(static_cast<const Word*>(array) + index, __ATOMIC_SEQ_CST);
  }
};

bool compare(std::uint64_t left, int cmp, std::uint64_t right) {
  switch (cmp) {
    case SHMEM_CMP_EQ:
      return left == right;
    case SHMEM_CMP_NE:
      return left != right;
    case SHMEM_CMP_GT:
      return left > right;
    case SHMEM_CMP_GE:
      return left >= right;
    case SHMEM_CMP_LT:
      return left < right;
    default:
      return left <= right;
  }
}

/// The variables that a call watches, and what it compares them with.
struct WaitSet {
  template <class T>
  WaitSet(const T* variables, std::size_t elements, const int* mask, int comparison, const T& value)
      : format(Format::of<T>()), ivars(variables), count(elements), status(mask), cmp(comparison), operands(&value) {}

  template <class T>
  WaitSet(const T* variables, std::size_t elements, const int* mask, int comparison, const T* values)
      : format(Format::of<T>()),
        ivars(variables),
        count(elements),
        status(mask),
        cmp(comparison),
        operands(values),
        is_vector(true) {}

  void check(const Library& library) const {
    require(cmp >= SHMEM_CMP_EQ && cmp <= SHMEM_CMP_LE, "cmp is {}, expected one of the SHMEM_CMP_ constants", cmp);
    if (count == 0) return;
    library.memory.readable(ivars, bytes_of(count, format.width));
    check_aligned(ivars, format.width);
    require(operands != nullptr, "cmp_values is a null pointer");
  }

  bool includes(std::size_t i) const { return status == nullptr || status[i] == 0; }
  bool holds(std::size_t i) const {
    return compare(format.key(ivars, i), cmp, format.key(operands, is_vector ? i : 0));
  }

  bool empty() const {
    std::size_t i = 0;
    while (i < count && !includes(i)) ++i;
    return i == count;
  }

  Format format;
  const void* ivars;
  std::size_t count;
  const int* status;
  int cmp;
  const void* operands;
  bool is_vector = false;
};

enum class Verb { kWait, kTest };

/// Whether `ready` came true: in the end for a wait, and at once for a test. In an empty set nothing is waited for.
template <class Ready>
[[gnu::always_inline]] inline bool await(Call call, Verb verb, const WaitSet& set, const Ready& ready) {
  return enter(call.routine, [&](const Library& library) {
    set.check(library);
    if (ready()) return true;
    if (verb == Verb::kTest || set.empty()) {
      give_way();
      return false;
    }
    // A reply from another core takes under a microsecond, and the runtime's wait would add a tenth to that.
    for (std::size_t looks = 0; looks < kQuickLooks; looks += set.count) {
      if (ready()) return true;
    }
    wait_for(library, ready);
    return true;
  });
}

[[gnu::noinline]] bool all(Call call, Verb verb, const WaitSet& set) {
  std::size_t next = 0;
  return await(call, verb, set, [&] {
    while (next < set.count && (!set.includes(next) || set.holds(next))) ++next;
    return next == set.count;
  });
}

[[gnu::noinline]] std::size_t any(Call call, Verb verb, const WaitSet& set) {
  // A series of calls must in the end return every index that holds, so the search starts anywhere.
  static thread_local std::minstd_rand random;
  const std::size_t first = set.count > 1 ? random() % set.count : 0;
  std::size_t found = kNone;
  await(call, verb, set, [&] {
    for (std::size_t step = 0; step < set.count && found == kNone; ++step) {
      const std::size_t i = first + step < set.count ? first + step : first + step - set.count;
      if (set.includes(i) && set.holds(i)) found = i;
    }
    return found != kNone;
  });
  return found;
}

[[gnu::noinline]] std::size_t some(Call call, Verb verb, const WaitSet& set, std::size_t* indices) {
  std::size_t found = 0;
  await(call, verb, set, [&] {
    if (found > 0) return true;
    require(indices != nullptr || set.empty(), "indices is a null pointer");
    for (std::size_t i = 0; indices != nullptr && i < set.count; ++i) {
      if (set.includes(i) && set.holds(i)) indices[found++] = i;
    }
    return found > 0;
  });
  return found;
}

/// Defines do_<name>_all, _any and _some, with `form` after each. An operand is one value or an array of them.
#define SYMFUSE_SET_ROUTINES(name, form, verb, All)                                                                  \
  template <class T, class Operand>                                                                                  \
  All do##name##_all##form(Call call, T* ivars, std::size_t count, const int* status, int cmp, Operand operand) {    \
    return All(all(call, verb, {ivars, count, status, cmp, operand}));                                               \
  }                                                                                                                  \
  template <class T, class Operand>                                                                                  \
  std::size_t do##name##_any##form(Call call, T* ivars, std::size_t count, const int* status, int cmp,               \
                                   Operand operand) {                                                                \
    return any(call, verb, {ivars, count, status, cmp, operand});                                                    \
  }                                                                                                                  \
  template <class T, class Operand>                                                                                  \
  std::size_t do##name##_some##form(Call call, T* ivars, std::size_t count, std::size_t* indices, const int* status, \
                                    int cmp, Operand operand) {                                                      \
    return some(call, verb, {ivars, count, status, cmp, operand}, indices);                                          \
  }

SYMFUSE_SET_ROUTINES(_wait_until, , Verb::kWait, void)
SYMFUSE_SET_ROUTINES(_wait_until, _vector, Verb::kWait, void)
SYMFUSE_SET_ROUTINES(_test, , Verb::kTest, int)
SYMFUSE_SET_ROUTINES(_test, _vector, Verb::kTest, int)

template <class T>
void do_wait_until(Call call, T* ivar, int cmp, T value) {
  do_wait_until_all(call, ivar, 1, nullptr, cmp, value);
}

template <class T>
int do_test(Call call, T* ivar, int cmp, T value) {
  return do_test_all(call, ivar, 1, nullptr, cmp, value);
}

template <class T>
void do_wait(Call call, T* ivar, T value) {
  do_wait_until(call, ivar, SHMEM_CMP_NE, value);
}

std::uint64_t await_signal(Call call, const std::uint64_t* flag, int cmp, std::uint64_t value) {
  const WaitSet set(flag, 1, nullptr, cmp, value);
  std::uint64_t seen = 0;
  bool done = false;
  await(call, Verb::kWait, set, [&] { return done = done || compare(seen = set.format.key(flag, 0), cmp, value); });
  return seen;
}

}  // namespace
}  // namespace symfuse::openshmem

using namespace symfuse::openshmem;

SYMFUSE_DEFINE_FAMILY(SYMFUSE_WAIT_TYPES, SYMFUSE_WAITS, SYMFUSE_DEFINE)
SYMFUSE_DEFINE_FAMILY(SYMFUSE_WAIT_TYPES, SYMFUSE_OLD_WAITS, SYMFUSE_DEFINE)

SYMFUSE_IMPLEMENT(void, shmem_wait_until, (long* ivar, int cmp, long cmp_value)) {
  do_wait_until({__func__}, ivar, cmp, cmp_value);
}
SYMFUSE_IMPLEMENT(void, shmem_wait, (long* ivar, long cmp_value)) { do_wait({__func__}, ivar, cmp_value); }

SYMFUSE_IMPLEMENT(uint64_t, shmem_signal_wait_until, (uint64_t * sig_addr, int cmp, uint64_t cmp_value)) {
  return await_signal({__func__}, sig_addr, cmp, cmp_value);
}

SYMFUSE_IMPLEMENT(uint64_t, shmem_signal_fetch, (const uint64_t* sig_addr)) {
  give_way();
  return await_signal({__func__}, sig_addr, SHMEM_CMP_GE, 0);
}
