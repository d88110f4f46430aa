#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "runtime/transport/shared_memory.h"
#include "symfuse/team.h"

namespace symfuse::detail {

class Board;

/// Memory of one size on each PE of a team. PEs here, and in all of `Transport`, have their numbers in the job.
class Segment {
 public:
  /// Slice `i` belongs to PE `pes[i]`.
  Segment(SharedSlices slices, std::span<const int> pes, const Board& board);

  int64_t size() const { return slices_.stride; }
  const Board& board() const { return *board_; }
  std::byte* local() const { return local_; }

  /// Null if `pe` has no part in this segment.
  std::byte* base(int pe) const { return bases_[pe]; }

 private:
  SharedSlices slices_;
  const Board* board_;
  std::vector<std::byte*> bases_;
  std::byte* local_;
};

/// The same place on every PE.
struct Address {
  const Segment* segment = nullptr;
  int64_t offset = 0;

  Address operator+(int64_t bytes) const { return {segment, offset + bytes}; }
  std::byte* local() const { return segment->local() + offset; }
};

struct AtomicRequest {
  AtomicOp op;
  int width;  ///< 4 or 8 bytes.
  std::uint64_t value;
  std::uint64_t expected;
};

/// Moves bytes between PEs. Callers have checked all arguments, and any thread may call.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// Returns when `source` may be reused. Puts arrive in any order, and by the end of `quiet`.
  virtual void put(int pe, Address dest, std::span<const std::byte> source) = 0;
  virtual void get(int pe, std::span<std::byte> dest, Address source) = 0;
  virtual std::uint64_t atomic(int pe, Address word, const AtomicRequest& request) = 0;

  /// Updates a 64-bit flag after all earlier puts to `pe`, and wakes its waiters. Release: pairs with `load_flag`.
  virtual void signal(int pe, Address flag, std::uint64_t value, SignalOp op) = 0;

  virtual void put_signal(int pe, Address dest, std::span<const std::byte> source, Address flag, std::uint64_t value,
                          SignalOp op) {
    put(pe, dest, source);
    signal(pe, flag, value, op);
  }

  virtual void fence() = 0;
  virtual void quiet() = 0;

  /// `address` on `pe` for plain loads and stores, or null. A later `signal` covers such stores as it covers puts.
  virtual std::byte* peer_pointer(int pe, Address address) = 0;

  /// Whether no `peer_pointer` is null, on any PE of the job.
  virtual bool maps_all_peers() const = 0;
};

/// Acquire: pairs with `Transport::signal`, so what was sent before the flag is visible after it. It is sequentially
/// consistent too, which `Doorbell` needs and which costs a load nothing more.
template <class Word = std::uint64_t>
Word load_flag(const void* flag) {
  return __atomic_load_n(static_cast<const Word*>(flag), __ATOMIC_SEQ_CST);
}

/// Loads and stores in the peers' mapped memory.
std::unique_ptr<Transport> make_shm_transport(Board& board);

/// Behaves as badly as a network may: it maps no peer, and delivers through `inner` late and out of order.
std::unique_ptr<Transport> make_delayed_transport(std::unique_ptr<Transport> inner, int own_pe);

}  // namespace symfuse::detail
