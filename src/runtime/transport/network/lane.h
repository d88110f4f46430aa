#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "runtime/sockets/tls.h"
#include "runtime/transport/network/wire.h"

namespace symfuse::detail {

/// One TLS connection to each peer, with the pieces of memory that wait to be sent on it or filled from it, in order.
/// It knows nothing of messages. One thread at a time calls it.
class Lane {
 public:
  /// Called only from `work` and `poll`. These may add pieces, and close connections.
  class Reports {
   public:
    virtual void on_ended(Wire::Watch& watch, bool done) noexcept = 0;
    virtual void on_closed(int pe, bool is_tampered) noexcept = 0;

   protected:
    ~Reports() = default;
  };

  struct Piece {
    enum class Way { kOut, kIn };

    Way way;
    std::byte* data;  ///< Null to drop what comes in.
    std::size_t bytes;
    Wire::Watch* watch;  ///< Or null.
  };

  Lane(int pes, Reports& reports);

  /// Comes before the first piece for `pe`.
  void adopt(int pe, TlsStream stream);
  void add(int pe, const Piece& piece);
  /// Its pieces fail, and so do later ones.
  void close(int pe);

  /// Whether `work` has any. If not, `events` becomes readable when `poll` has.
  bool has_work() const { return !due_.empty(); }
  int events() const { return epoll_.get(); }
  /// Makes `events` readable while `file` is.
  void also_wake_for(const FileDescriptor& file);

  /// Gives each connection that has work one batch in each way. Returns whether any had.
  bool work();
  /// The same, after asking the kernel which sockets are ready.
  bool poll();

 private:
  /// Unlike a deque, it allocates nothing in steady use.
  class Queue {
   public:
    std::size_t size() const { return pieces_.size() - first_; }
    Piece& operator[](std::size_t index) { return pieces_[first_ + index]; }
    void push(const Piece& piece) { pieces_.push_back(piece); }
    Wire::Watch* pop();

   private:
    std::vector<Piece> pieces_;
    std::size_t first_ = 0;
  };

  struct Connection {
    TlsStream stream;
    Queue outgoing;
    Queue incoming;
    std::size_t encrypted = 0;  ///< The first outgoing pieces, which are all in the stream's buffer.
    std::uint32_t awaited = 0;  ///< The events that epoll watches for.
    bool is_readable = false;
    bool is_blocked = false;  ///< The socket has no room.
    bool is_due = false;
  };

  void make_due(int pe);
  void serve(int pe);
  bool receive_batch(Connection& connection);
  void send_batch(Connection& connection);
  void encrypt_batch(Connection& connection);
  void end_first(Queue& queue, bool done);
  void await_events(int pe);

  Reports& reports_;
  FileDescriptor epoll_;
  std::vector<Connection> connections_;  ///< By PE.
  std::vector<int> due_;
  std::vector<int> serving_;
  std::array<std::byte, TlsStream::kRecordBytes> record_{};  ///< For short pieces to share, and for what is dropped.
};

}  // namespace symfuse::detail
