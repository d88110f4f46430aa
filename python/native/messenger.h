#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "links.h"

namespace symfuse::python {

/// One end of a message.
struct Transfer {
  enum class Direction { kSend, kReceive };
  static constexpr int kAnyPeer = -1;
  /// The size of an end whose own argument was bad. It is posted all the same, so that the other end does not wait.
  static constexpr std::int64_t kRefused = -1;

  Direction direction;
  int peer;  ///< `kAnyPeer` gives way to the sender, once there is one.
  std::int64_t tag;
  std::byte* data;  ///< Borrowed until the transfer has `ended`, or the messenger is closed.
  std::int64_t bytes;

  std::int64_t peer_bytes = 0;  ///< The size of the other end. Nothing moves unless it equals `bytes`.
  std::int64_t moved = 0;
  bool watched = false;
  std::atomic<bool> ended{false};  ///< Release: whoever sees it sees the data and the fields above.
};

/// Sends and receives between the PEs of a team. Any thread may call.
///
/// A send offers its tag and size. Once a receive matches the offer, the receiver answers with its own size, and then
/// the data follows in pieces. So a link only ever holds data that has somewhere to go, and no message blocks another.
/// Messages of one sender and tag match in the order in which they were posted.
///
/// A thread that waits moves all transfers. While none does, a thread of the messenger's own takes over.
class Messenger {
 public:
  /// Collective.
  explicit Messenger(const Team& team);
  Messenger(const Messenger&) = delete;
  Messenger& operator=(const Messenger&) = delete;
  ~Messenger() { close(false); }

  void post(const std::shared_ptr<Transfer>& transfer);

  /// Whether `transfer` ended within the `limit`. Throws if the job fails, or a PE that the transfer needs is lost.
  bool wait(const Transfer& transfer, const WaitOptions& limit);

  /// Moves what has arrived, without waiting. A send ends once its last piece is on the link, so a PE that has learned
  /// of that by other means calls this to have the data.
  void catch_up();
  /// Whether every transfer has ended. It takes no lock.
  bool is_idle() const { return unfinished_ == 0; }

  /// Makes the end of `transfer`, even a past one, wake `await_watched`.
  void watch(Transfer& transfer);
  /// Returns if a watched transfer has ended since it last did. It moves nothing and blames no PE, and throws only once
  /// the messenger is closed.
  void await_watched();

  /// Drops the transfers that have not ended, and waits for no peer. After a `farewell`, a peer that receives from any
  /// PE does not take this one's leaving for a fault.
  void close(bool farewell);

 private:
  using Posted = std::shared_ptr<Transfer>;
  enum Kind : std::int64_t { kOffer, kAnswer, kPiece };

  struct Offer {
    int peer;
    std::int64_t id;
    std::int64_t bytes;
  };

  struct Peer {
    std::deque<Links::Header> unwritten;  ///< Offers and answers for which the link had no room yet.
    // Both are in the order of the answers, so a piece need not say whose it is.
    std::deque<Posted> sending;
    std::deque<Posted> receiving;
  };

  class Waiter;

  // These need the mutex.
  void check_open() const;
  void post_send(const Posted& send);
  void post_receive(const Posted& receive);
  void enqueue(int peer, const Links::Header& header);
  void advance();
  void read_from(int peer);
  void write_to(int peer);
  void on_offer(std::int64_t tag, const Offer& offer);
  void on_answer(const Links::Header& answer);
  void on_piece(int peer, const Links::Packet& piece);
  void answer(const Offer& offer, const Posted& receive);
  void count_piece(std::deque<Posted>& queue, std::int64_t bytes);
  void end(Transfer& transfer);
  void tell_watcher(const Transfer& transfer);
  std::vector<int> possible_senders() const;
  bool is_unattended() const { return unfinished_ > 0 && waiters_ == 0 && !closed_; }
  void call_stand_in();

  void stand_in();

  Links links_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::map<std::int64_t, Posted> offered_;        ///< Sends without an answer, by id.
  std::multimap<std::int64_t, Posted> expected_;  ///< Receives without an offer, by tag and then by age.
  std::multimap<std::int64_t, Offer> offers_;     ///< Offers without a receive, likewise.
  std::int64_t next_id_ = 0;
  std::atomic<std::int64_t> unfinished_ = 0;  ///< Transfers that have not ended, and headers that are unwritten.
  int waiters_ = 0;
  bool closed_ = false;
  bool watched_has_ended_ = false;
  std::condition_variable watcher_bell_;
  bool stand_in_called_ = false;
  std::condition_variable stand_in_bell_;
  std::thread stand_in_;
};

}  // namespace symfuse::python
