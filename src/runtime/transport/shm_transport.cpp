#include <atomic>

#include "base/copy.h"
#include "runtime/transport/board.h"
#include "runtime/transport/transport.h"

namespace symfuse::detail {
namespace {

class ShmTransport final : public Transport {
 public:
  explicit ShmTransport(Board& board) : board_(board) {}

  void put(int pe, Address dest, std::span<const std::byte> source) override {
    copy_bytes(peer_pointer(pe, dest), source.data(), std::ssize(source));
  }

  void get(int pe, std::span<std::byte> dest, Address source) override {
    copy_bytes(dest.data(), peer_pointer(pe, source), std::ssize(dest));
  }

  std::uint64_t atomic(int pe, Address word, const AtomicRequest& request) override {
    const std::uint64_t before = apply_atomic(peer_pointer(pe, word), request);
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

 private:
  Board& board_;
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(Board& board) { return std::make_unique<ShmTransport>(board); }

}  // namespace symfuse::detail
