#include <atomic>
#include <utility>

#include "base/copy.h"
#include "runtime/transport/board.h"
#include "runtime/transport/transport.h"

namespace symfuse::detail {
namespace {

template <class Word>
std::uint64_t apply(std::byte* place, const AtomicRequest& request) {
  const std::atomic_ref word(*reinterpret_cast<Word*>(place));
  const auto value = static_cast<Word>(request.value);
  auto expected = static_cast<Word>(request.expected);
  switch (request.op) {
    case AtomicOp::kFetch:
      return word.load();
    case AtomicOp::kSwap:
      return word.exchange(value);
    case AtomicOp::kCompareSwap:
      word.compare_exchange_strong(expected, value);
      return expected;
    case AtomicOp::kAdd:
      return word.fetch_add(value);
    case AtomicOp::kAnd:
      return word.fetch_and(value);
    case AtomicOp::kOr:
      return word.fetch_or(value);
    case AtomicOp::kXor:
      return word.fetch_xor(value);
  }
  __builtin_unreachable();
}

class ShmTransport final : public Transport {
 public:
  explicit ShmTransport(Board& board) : board_(board) {}

  void put(int pe, Address dest, std::span<const std::byte> source) override {
    copy_bytes(peer_pointer(pe, dest), source.data(), std::ssize(source), std::ssize(source));
  }

  void get(int pe, std::span<std::byte> dest, Address source) override {
    copy_bytes(dest.data(), peer_pointer(pe, source), std::ssize(dest), std::ssize(dest));
  }

  std::uint64_t atomic(int pe, Address word, const AtomicRequest& request) override {
    std::byte* const place = peer_pointer(pe, word);
    const std::uint64_t before =
        request.width == 4 ? apply<std::uint32_t>(place, request) : apply<std::uint64_t>(place, request);
    if (request.op != AtomicOp::kFetch) board_.doorbell(pe).ring();
    return before;
  }

  void signal(int pe, Address flag, std::uint64_t value, SignalOp op) override {
    const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(peer_pointer(pe, flag)));
    if (op == SignalOp::kSet) {
      word.store(value);
    } else {
      word.fetch_add(value);
    }
    board_.doorbell(pe).ring();
  }

  /// The same as the default, with the calls inlined: if the stores to a line that its reader is polling come close
  /// enough together, the line changes hands once.
  void put_signal(int pe, Address dest, std::span<const std::byte> source, Address flag, std::uint64_t value,
                  SignalOp op) override {
    put(pe, dest, source);
    signal(pe, flag, value, op);
  }

  void fence() override { std::atomic_thread_fence(std::memory_order_release); }
  void quiet() override { std::atomic_thread_fence(std::memory_order_seq_cst); }

  std::byte* peer_pointer(int pe, Address address) override { return address.segment->base(pe) + address.offset; }

  bool maps_all_peers() const override { return true; }

 private:
  Board& board_;
};

}  // namespace

Segment::Segment(SharedSlices slices, std::span<const int> pes, const Board& board)
    : slices_(std::move(slices)), board_(&board), bases_(board.pes()) {
  for (int64_t member = 0; member < std::ssize(pes); ++member) bases_[pes[member]] = slices_.slice(member);
  local_ = bases_[board.pe()];
}

std::unique_ptr<Transport> make_shm_transport(Board& board) { return std::make_unique<ShmTransport>(board); }

}  // namespace symfuse::detail
