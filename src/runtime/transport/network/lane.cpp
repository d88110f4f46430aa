#include "runtime/transport/network/lane.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

constexpr std::uint32_t kNoConnection = ~0U;

void advance(Lane::Piece& piece, std::size_t bytes) {
  if (piece.data != nullptr) piece.data += bytes;
  piece.bytes -= bytes;
}

}  // namespace

Wire::Watch* Lane::Queue::pop() {
  Wire::Watch* const watch = pieces_[first_++].watch;
  if (first_ >= size())
    pieces_.erase(pieces_.begin(), pieces_.begin() + static_cast<int64_t>(std::exchange(first_, 0)));
  return watch;
}

Lane::Lane(int pes, Reports& reports) : reports_(reports), epoll_(::epoll_create1(EPOLL_CLOEXEC)), connections_(pes) {
  if (!epoll_) fail_system("open an epoll");
}

void Lane::adopt(int pe, TlsStream stream) { connections_[pe].stream = std::move(stream); }

void Lane::add(int pe, const Piece& piece) {
  (piece.way == Piece::Way::kOut ? connections_[pe].outgoing : connections_[pe].incoming).push(piece);
  make_due(pe);
}

/// A forked child may keep the socket open, and with that in the epoll, so closing it is not enough.
void Lane::close(int pe) {
  Connection& connection = connections_[pe];
  if (std::exchange(connection.awaited, 0) != 0)
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, connection.stream.socket().get(), nullptr);
  ::shutdown(connection.stream.socket().get(), SHUT_RDWR);
  connection.stream = {};
  make_due(pe);
}

void Lane::also_wake_for(const FileDescriptor& file) {
  epoll_event event{EPOLLIN, {.u32 = kNoConnection}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, file.get(), &event) != 0) fail_system("watch an eventfd");
}

void Lane::make_due(int pe) {
  if (!std::exchange(connections_[pe].is_due, true)) due_.push_back(pe);
}

bool Lane::work() {
  serving_.clear();
  serving_.swap(due_);
  for (const int pe : serving_) serve(pe);
  return !serving_.empty();
}

bool Lane::poll() {
  std::array<epoll_event, 32> ready;
  const int count = ::epoll_wait(epoll_.get(), ready.data(), ready.size(), 0);
  for (const epoll_event& event : std::span(ready).first(std::max(count, 0))) {
    if (event.data.u32 == kNoConnection) continue;
    Connection& connection = connections_[event.data.u32];
    connection.is_readable = (event.events & ~EPOLLOUT) != 0;
    if ((event.events & ~EPOLLIN) != 0) connection.is_blocked = false;
    make_due(static_cast<int>(event.data.u32));
  }
  return work();
}

/// Receiving comes first, so that the answers to what has arrived leave in the same turn.
void Lane::serve(int pe) {
  Connection& connection = connections_[pe];
  const bool has_more_to_read = receive_batch(connection);
  send_batch(connection);
  if (connection.stream.is_open()) {
    connection.is_due = false;
    if (has_more_to_read || (connection.outgoing.size() > 0 && !connection.is_blocked)) make_due(pe);
    return await_events(pe);
  }
  if (connection.stream.socket()) {
    const bool is_tampered = connection.stream.status() == TlsStream::Status::kInvalid;
    close(pe);
    reports_.on_closed(pe, is_tampered);
  }
  while (connection.incoming.size() + connection.outgoing.size() > 0)
    end_first(connection.incoming.size() > 0 ? connection.incoming : connection.outgoing, false);
  connection.is_due = false;
}

/// Returns whether it has stopped early. It does not read until the socket is empty: epoll tells of what is left, and
/// one more system call would delay every short message.
bool Lane::receive_batch(Connection& connection) {
  bool is_readable = std::exchange(connection.is_readable, false);
  for (std::size_t done = 0; connection.incoming.size() > 0;) {
    if (!std::exchange(is_readable, false) && !connection.stream.has_buffered()) break;
    if (done > TlsStream::kBatchBytes) return true;
    Piece& piece = connection.incoming[0];
    const std::size_t got =
        connection.stream.read(piece.data != nullptr ? std::span(piece.data, piece.bytes)
                                                     : std::span(record_).first(std::min(piece.bytes, record_.size())));
    if (got == 0) break;
    advance(piece, got);
    done += got;
    if (piece.bytes == 0) end_first(connection.incoming, true);
  }
  return false;
}

/// A piece has ended when the kernel has it, since a PE may exit right after that.
void Lane::send_batch(Connection& connection) {
  if (connection.is_blocked || connection.outgoing.size() == 0 || !connection.stream.is_open()) return;
  if (connection.stream.unsent() == 0) encrypt_batch(connection);
  if (!connection.stream.is_open()) return;
  const TlsStream::Flushed flushed = connection.stream.flush();
  connection.is_blocked = flushed != TlsStream::Flushed::kAll;
  for (; connection.encrypted > 0 && !connection.is_blocked; --connection.encrypted)
    end_first(connection.outgoing, true);
  // A reader first takes the peer's last words, and then finds the end by itself.
  if (flushed == TlsStream::Flushed::kBroken && connection.incoming.size() == 0) connection.stream.hang_up();
}

/// Short pieces, and the start of a long one behind them, share a record. The rest is encrypted where it lies.
void Lane::encrypt_batch(Connection& connection) {
  TlsStream& stream = connection.stream;
  std::size_t gathered = 0;
  for (std::size_t done = 0; connection.encrypted < connection.outgoing.size() && done < TlsStream::kBatchBytes;) {
    Piece& piece = connection.outgoing[connection.encrypted];
    std::size_t bytes = std::min(piece.bytes, record_.size() - gathered);
    if (bytes == record_.size()) {
      bytes = std::min(piece.bytes, TlsStream::kBatchBytes) / record_.size() * record_.size();
      stream.write({piece.data, bytes});
    } else {
      std::copy_n(piece.data, bytes, &record_[gathered]);
      gathered += bytes;
      if (gathered == record_.size()) stream.write(std::span(record_).first(std::exchange(gathered, 0)));
    }
    advance(piece, bytes);
    done += bytes;
    if (piece.bytes == 0) ++connection.encrypted;
  }
  stream.write(std::span(record_).first(gathered));
}

void Lane::end_first(Queue& queue, bool done) {
  if (Wire::Watch* const watch = queue.pop()) reports_.on_ended(*watch, done);
}

/// A socket that nothing waits for leaves the epoll, which would otherwise keep reporting that it has hung up.
void Lane::await_events(int pe) {
  Connection& connection = connections_[pe];
  const std::uint32_t wanted =
      (connection.incoming.size() > 0 ? EPOLLIN : 0U) | (connection.is_blocked ? EPOLLOUT : 0U);
  const std::uint32_t before = std::exchange(connection.awaited, wanted);
  if (wanted == before) return;
  epoll_event event{wanted, {.u32 = static_cast<std::uint32_t>(pe)}};
  const int change = before == 0 ? EPOLL_CTL_ADD : wanted == 0 ? EPOLL_CTL_DEL : EPOLL_CTL_MOD;
  if (::epoll_ctl(epoll_.get(), change, connection.stream.socket().get(), &event) == 0) return;
  connection.stream.hang_up();
  make_due(pe);
}

}  // namespace symfuse::detail
