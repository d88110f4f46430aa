#include "messenger.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace symfuse::python {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using std::int64_t;

/// A blocking call is a post and then a wait. The stand-in leaves it this long to arrive, since the two would only
/// compete for a core.
constexpr auto kGrace = 200us;

/// A receive from any PE that has to watch them one by one gets round to each within this time.
constexpr Seconds kWatchCycle = 1s;

/// Removes and returns the oldest entry under `tag` that `fits`.
template <class T, class Fits>
std::optional<T> take_oldest(std::multimap<int64_t, T>& entries, int64_t tag, const Fits& fits) {
  for (auto entry = entries.lower_bound(tag); entry != entries.end() && entry->first == tag; ++entry) {
    if (fits(entry->second)) return std::move(entries.extract(entry).mapped());
  }
  return std::nullopt;
}

bool accepts(const Transfer& receive, int sender) {
  return receive.peer == sender || receive.peer == Transfer::kAnyPeer;
}

bool has_data(const Transfer& matched) { return matched.bytes > 0 && matched.bytes == matched.peer_bytes; }

/// Releases a held lock for as long as it lives.
class Released {
 public:
  explicit Released(std::unique_lock<std::mutex>& lock) : lock_(lock) { lock_.unlock(); }
  Released(const Released&) = delete;
  Released& operator=(const Released&) = delete;
  ~Released() { lock_.lock(); }

 private:
  std::unique_lock<std::mutex>& lock_;
};

}  // namespace

/// Counts a waiting thread, and leaves what is unfinished to the stand-in. It comes and goes under the mutex.
class Messenger::Waiter {
 public:
  explicit Waiter(Messenger& messenger) : messenger_(messenger) { ++messenger_.waiters_; }
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter() {
    --messenger_.waiters_;
    messenger_.call_stand_in();
  }

 private:
  Messenger& messenger_;
};

Messenger::Messenger(const Team& team) : links_(team), peers_(team.size()) {}

void Messenger::post(const Posted& transfer) {
  const std::lock_guard lock(mutex_);
  check_open();
  if (!stand_in_.joinable()) stand_in_ = std::thread([this] { stand_in(); });
  ++unfinished_;
  transfer->direction == Transfer::Direction::kSend ? post_send(transfer) : post_receive(transfer);
  advance();
  call_stand_in();
}

bool Messenger::wait(const Transfer& transfer, const WaitOptions& limit) {
  const Clock::time_point start = Clock::now();
  std::unique_lock lock(mutex_);
  const Waiter waiter(*this);
  for (std::size_t turn = 0; !transfer.ended; ++turn) {
    check_open();
    const std::uint64_t seen = links_.bell();
    // Farewells are read before the links, or a PE's last offer might be missed.
    const std::vector<int> senders = transfer.peer == Transfer::kAnyPeer ? possible_senders() : std::vector<int>();
    advance();
    if (transfer.ended) break;

    WaitOptions step = limit;
    if (limit.timeout) step.timeout = std::max<Seconds>(*limit.timeout - (Clock::now() - start), 0s);
    std::optional<int> watched;
    if (transfer.peer != Transfer::kAnyPeer) {
      watched = transfer.peer;
    } else if (std::ssize(senders) < links_.size() - 1) {  // Watching the whole team would blame those that left.
      if (senders.empty()) throw Error(ErrorCode::kPeerLost, "all other PEs have left the job");
      watched = senders[turn % senders.size()];
      const Seconds share = kWatchCycle / std::ssize(senders);
      if (!step.timeout || share < *step.timeout) step = {.timeout = share};
    }
    const Released released(lock);
    if (step.timeout == 0s && step.failure.empty()) {
      links_.check(seen, watched);
      return false;
    }
    links_.await_bell(seen, watched, step);
  }
  return true;
}

void Messenger::catch_up() try {
  const std::lock_guard lock(mutex_);
  if (!closed_) advance();
} catch (const Error&) {  // The job has failed, as every later wait will say.
}

void Messenger::watch(Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  transfer.watched = true;
  if (transfer.ended) tell_watcher(transfer);
}

void Messenger::await_watched() {
  std::unique_lock lock(mutex_);
  watcher_bell_.wait(lock, [&] { return std::exchange(watched_has_ended_, false) || closed_; });
  check_open();
}

void Messenger::close(bool farewell) {
  std::unique_lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  try {
    if (farewell) links_.say_farewell();
    links_.ring();
  } catch (const Error&) {  // A job that has failed has ended every wait already.
  }
  lock.unlock();
  watcher_bell_.notify_all();
  stand_in_bell_.notify_one();
  if (stand_in_.joinable()) stand_in_.join();
}

void Messenger::check_open() const {
  if (closed_) throw Error(ErrorCode::kClosed, "the process group has been destroyed");
}

void Messenger::post_send(const Posted& send) {
  offered_.emplace(next_id_, send);
  enqueue(send->peer, {.kind = kOffer, .id = next_id_++, .tag = send->tag, .bytes = send->bytes});
}

void Messenger::post_receive(const Posted& receive) {
  const auto fits = [&](const Offer& offer) { return accepts(*receive, offer.peer); };
  if (const std::optional<Offer> offer = take_oldest(offers_, receive->tag, fits)) return answer(*offer, receive);
  expected_.emplace(receive->tag, receive);
}

void Messenger::enqueue(int peer, const Links::Header& header) {
  peers_[peer].unwritten.push_back(header);
  ++unfinished_;
}

/// Does all that was possible when it began. Whatever becomes possible later rings the bell.
void Messenger::advance() {
  for (int peer = 0; peer < links_.size(); ++peer) {
    read_from(peer);
    write_to(peer);
  }
}

void Messenger::read_from(int peer) {
  for (int count = 0; count < Links::kSlots; ++count) {
    const std::optional<Links::Packet> packet = links_.peek(peer);
    if (!packet) return;
    const Links::Header& header = packet->header;
    if (header.kind == kOffer) on_offer(header.tag, {peer, header.id, header.bytes});
    if (header.kind == kAnswer) on_answer(header);
    if (header.kind == kPiece) on_piece(peer, *packet);
    links_.pop(peer);
  }
}

void Messenger::write_to(int peer) {
  std::deque<Links::Header>& unwritten = peers_[peer].unwritten;
  for (; !unwritten.empty() && links_.has_room(peer); unwritten.pop_front(), --unfinished_) {
    links_.write(peer, unwritten.front());
  }
  std::deque<Posted>& sending = peers_[peer].sending;
  for (int count = 0; count < Links::kSlots && !sending.empty() && links_.has_room(peer); ++count) {
    Transfer& send = *sending.front();
    const int64_t bytes = std::min(send.bytes - send.moved, links_.max_payload());
    links_.write(peer, {.kind = kPiece, .bytes = bytes}, std::span(send.data + send.moved, bytes));
    count_piece(sending, bytes);
  }
}

void Messenger::on_offer(int64_t tag, const Offer& offer) {
  const auto fits = [&](const Posted& receive) { return accepts(*receive, offer.peer); };
  if (const std::optional<Posted> receive = take_oldest(expected_, tag, fits)) return answer(offer, *receive);
  offers_.emplace(tag, offer);
}

void Messenger::answer(const Offer& offer, const Posted& receive) {
  receive->peer = offer.peer;
  receive->peer_bytes = offer.bytes;
  enqueue(offer.peer, {.kind = kAnswer, .id = offer.id, .bytes = receive->bytes});
  has_data(*receive) ? peers_[offer.peer].receiving.push_back(receive) : end(*receive);
}

void Messenger::on_answer(const Links::Header& answer) {
  const Posted send = std::move(offered_.extract(answer.id).mapped());
  send->peer_bytes = answer.bytes;
  has_data(*send) ? peers_[send->peer].sending.push_back(send) : end(*send);
}

void Messenger::on_piece(int peer, const Links::Packet& piece) {
  const Transfer& receive = *peers_[peer].receiving.front();
  std::memcpy(receive.data + receive.moved, piece.payload, piece.header.bytes);
  count_piece(peers_[peer].receiving, piece.header.bytes);
}

void Messenger::count_piece(std::deque<Posted>& queue, int64_t bytes) {
  Transfer& transfer = *queue.front();
  transfer.moved += bytes;
  if (transfer.moved < transfer.bytes) return;
  end(transfer);
  queue.pop_front();
}

void Messenger::end(Transfer& transfer) {
  transfer.ended.store(true, std::memory_order_release);
  --unfinished_;
  tell_watcher(transfer);
}

void Messenger::tell_watcher(const Transfer& transfer) {
  if (!transfer.watched) return;
  watched_has_ended_ = true;
  watcher_bell_.notify_all();
}

std::vector<int> Messenger::possible_senders() const {
  std::vector<int> senders;
  for (int peer = 0; peer < links_.size(); ++peer) {
    if (peer != links_.pe() && !links_.has_said_farewell(peer)) senders.push_back(peer);
  }
  return senders;
}

void Messenger::call_stand_in() {
  if (is_unattended() && !std::exchange(stand_in_called_, true)) stand_in_bell_.notify_one();
}

/// It watches no peer: a lost one is an error of the call that waits for it.
void Messenger::stand_in() try {
  std::unique_lock lock(mutex_);
  for (;; stand_in_called_ = false) {
    stand_in_bell_.wait(lock, [&] { return stand_in_called_ || closed_; });
    if (stand_in_bell_.wait_for(lock, kGrace, [&] { return closed_; })) return;
    while (is_unattended()) {
      const std::uint64_t seen = links_.bell();
      advance();
      if (!is_unattended()) break;
      const Released released(lock);
      links_.await_bell(seen, links_.pe(), {});
    }
  }
} catch (const Error&) {  // The job has failed, as every later wait will say.
}

}  // namespace symfuse::python
