#include "runtime/transport/network/network.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/errors.h"
#include "base/event.h"
#include "base/settings.h"
#include "base/thread_pool.h"

namespace symfuse::detail {
namespace {

using namespace std::chrono_literals;

/// How often the driver looks for what no message announces.
constexpr auto kTick = 200ms;

/// Every PE is known to be running by then, so only a wrong route or a firewall takes longer.
constexpr Seconds kTimeToConnect = 30s;

/// How long transfers may go on in a job that has failed. The word of the failure may be queued behind them.
constexpr Seconds kTimeToFail = 500ms;

/// How long a PE that leaves waits for a host that takes nothing.
constexpr Seconds kTimeToLeave = 2s;

/// While the PEs connect, they meet this often. That is how they learn of one that has died.
constexpr Seconds kBetweenMeetings = 100ms;

/// UCX's addresses have some hundred bytes for each device.
constexpr std::size_t kLongestAddress = 64 * kKiB;

/// Past this many messages, a sender waits for the network to catch up.
constexpr int64_t kLongestBacklog = 4096;

}  // namespace

Network::Network(Bootstrap& peers, Board& board, const OpenWire& open_wire, Options options)
    : board_(board),
      options_(std::move(options)),
      timeout_(options_.timeout),
      outbox_(board),
      inbox_(board, outbox_),
      ticks_since_death_(board.pes()) {
  try {
    open(peers, open_wire);
    connect(peers);
    confirm(peers);
  } catch (...) {
    stop();
    throw;
  }
}

Network::~Network() { stop(); }

/// Those that wait for a stopped PE must give up before the rest take them for stopped too.
Seconds Network::time_to_connect() const {
  return options_.timeout > 0s ? std::min(options_.timeout / 2, kTimeToConnect) : kTimeToConnect;
}

void Network::open(Bootstrap& peers, const OpenWire& open_wire) {
  peers.together([&] {
    wake_driver_ = open_event();
    wire_ = open_wire(inbox_);
    outbox_.attach(wire_.get());
    inbox_.attach(wire_.get());
  });
}

void Network::connect(Bootstrap& peers) {
  std::vector<std::byte> mine;
  peers.together([&] { mine = wire_->address(); });
  const std::vector<std::size_t> lengths = peers.all_gather(mine.size());
  const std::size_t longest = std::max(std::ranges::max(lengths), mine.size());
  require(longest <= kLongestAddress, "init: a PE's address has {} bytes, and the limit is {}", longest,
          kLongestAddress);
  mine.resize(longest);
  std::vector<std::byte> all(longest * lengths.size());
  peers.all_gather_bytes(all, mine);

  const Deadline deadline(time_to_connect(), &options_.interrupted);
  peers.together([&] {
    for (const int pe : board_.hosts().others()) wire_->connect(pe, std::span(all).subspan(pe * longest, lengths[pe]));
  });
  for (bool all_are_done = false; !all_are_done;) {
    std::optional<int> missing;
    peers.together([&] {
      missing = wire_->finish_connecting(deadline.within(kBetweenMeetings));
      if (missing && deadline.passed())
        fail(ErrorCode::kTimeout, "no connection with PE {} came about in {} s; {}", *missing,
             time_to_connect().count(), kHowToChooseTheNetwork);
    });
    all_are_done = std::ranges::max(peers.all_gather(missing ? 1 : 0)) == 0;
  }
}

/// A round trip to each, so that a wrong route shows now, and a connection exists to break when a PE dies.
void Network::confirm(Bootstrap& peers) {
  peers.together([&] {
    driver_ = start_thread("symfuse-network", [this] { drive(); });
    post([&](Outbox& outbox) {
      for (const int pe : board_.hosts().others()) outbox.mark_unconfirmed(pe);
      outbox.ask_for_confirmation();
    });
    wait_for_all({time_to_connect(), true});
    for (const int pe : board_.hosts().others()) {
      if (board_.presence(pe) != Presence::kPresent) board_.fail(peer_lost("the network", pe, board_.presence(pe)));
    }
    if (!board_.failed()) return;
    const Error cause = board_.failure();
    fail(cause.code(), "{}; {}", cause.what(), kHowToChooseTheNetwork);
  });
}

void Network::expose(std::uint64_t id, const std::shared_ptr<std::byte>& memory, int64_t size) {
  const std::lock_guard lock(mutex_);
  inbox_.expose(id, memory, size);
}

void Network::withdraw(std::uint64_t id, FunctionRef<bool()> unused) {
  const auto over = [&] {
    const std::lock_guard lock(mutex_);
    inbox_.withdraw(id);
    return !wire_ || unused();
  };
  if (!over()) end_or_shut(over);
}

NetworkTraffic Network::traffic() {
  const std::lock_guard lock(mutex_);
  return outbox_.traffic();
}

Outbox::Ticket Network::post(FunctionRef<void(Outbox&)> send, Departure departure) {
  if (outbox_.backlog() > kLongestBacklog) await_all();
  const std::lock_guard lock(mutex_);
  send(outbox_);
  if (wire_ && departure == Departure::kNow && wire_->flush()) board_.doorbell(board_.pe()).ring();
  if (outbox_.backlog() > 0 || (wire_ && wire_->has_work())) wake_driver();
  return outbox_.latest();
}

/// For work that the wire has queued, which raises no event of its own. It runs under the lock.
void Network::wake_driver() {
  if (std::exchange(driver_asleep_, false)) ::eventfd_write(wake_driver_.get(), 1);
}

void Network::await(Outbox::Ticket ticket) {
  wait([&] { return outbox_.has_ended(ticket); }, usual_patience());
}

void Network::await_all() { wait_for_all(usual_patience()); }

void Network::settle() { wait_for_all({kTimeToLeave}); }

void Network::ask_for_waits() {
  post([](Outbox& outbox) { outbox.tell_all({.kind = MessageKind::kWhomDoYouAwait}); });
}

void Network::leave(Presence how) {
  post([&](Outbox& outbox) {
    announce_failure();
    for (const int pe : board_.hosts().others()) {
      // Without an answer we might close a socket that holds unread data, and the reset would discard ours.
      outbox.request(pe, {.kind = MessageKind::kGoodbye, .value = static_cast<std::uint64_t>(how)}, {.answered = true});
    }
  });
  wait_for_all({.longest = kTimeToLeave, .fails_the_job = false});
}

void Network::wait_for_all(Patience patience) {
  if (outbox_.backlog() == 0 && !board_.failed()) return;
  std::unique_lock lock(mutex_);
  announce_failure();
  const Outbox::Ticket last = outbox_.latest();
  lock.unlock();
  wait([&] { return outbox_.oldest() > last; }, patience);
}

/// `ended` runs under the lock. Patience counts from when the oldest message last changed.
void Network::wait(FunctionRef<bool()> ended, Patience patience) {
  Outbox::Ticket oldest = 0;
  int slowest = 0;
  const auto over = [&] {
    const std::lock_guard lock(mutex_);
    if (ended()) return true;
    oldest = outbox_.oldest();
    slowest = outbox_.destination_of_oldest();
    return false;
  };
  for (bool patient = true; patient && !board_.failed();) {
    if (spin_until([&] { return over() || (poll(), false); }, options_.spin)) return;
    patient = sleep_until([&, stuck = oldest] { return over() || oldest != stuck; }, slowest, patience);
  }
  if (!over()) end_or_shut(over);
}

/// For transfers that nobody wants any more. Only shutting the wire is sure to end them.
void Network::end_or_shut(FunctionRef<bool()> over) {
  std::unique_lock lock(mutex_);
  announce_failure();
  lock.unlock();
  hand_over();
  for (const Deadline deadline(kTimeToFail); !over();) {
    if (deadline.passed()) return shut();
    board_.doorbell(board_.pe()).sleep(over, deadline.nap());
  }
}

/// Returns false if the wait for `pe` is to be given up.
bool Network::sleep_until(FunctionRef<bool()> moved, int pe, Patience patience) {
  hand_over();
  const Deadline deadline = Deadline::from_setting(patience.longest);
  // An interrupt here ends the job, so one that a caller is only cleaning up after must not count.
  const Deadline stalled(1s);
  Sleepers::Entry sleeper(board_.sleepers());
  while (!moved()) {
    if (board_.failed()) return false;
    sleeper.awaits(PeSet().set(pe));
    if (deadline.passed()) {
      if (!patience.fails_the_job) return false;
      board_.fail({ErrorCode::kTimeout,
                   fmt::format("a transfer timed out after {} s waiting for PE {}", patience.longest.count(), pe), pe});
    } else if (patience.interruptible && stalled.passed() && options_.interrupted && options_.interrupted()) {
      board_.fail({ErrorCode::kInterrupted, fmt::format("PE {}: interrupted", board_.pe()), board_.pe()});
    }
    board_.doorbell(board_.pe()).sleep([&] { return moved() || board_.failed(); }, deadline.nap(50ms));
  }
  return true;
}

void Network::announce_failure() {
  if (!board_.failed() || std::exchange(failure_announced_, true)) return;
  const ErrorRecord record(board_.failure());
  outbox_.tell_all({.kind = MessageKind::kFailure}, std::as_bytes(std::span(&record, 1)));
}

void Network::poll() {
  polled_.store(true, std::memory_order_relaxed);
  std::unique_lock lock(mutex_);
  if (!wire_ || !wire_->progress()) return;
  if (wire_->has_work()) wake_driver();  // This thread's wait may be over.
  lock.unlock();
  board_.doorbell(board_.pe()).ring();
}

void Network::hand_over() {
  polled_.store(false, std::memory_order_relaxed);
  ::eventfd_write(wake_driver_.get(), 1);
}

/// A forked child keeps a dead PE's sockets open, so whoever can see the process tells the others. It waits a tick,
/// for the PE's last messages to arrive first.
void Network::watch_processes() {
  for (int pe = 0; pe < board_.pes(); ++pe) {
    int& ticks = ticks_since_death_[pe];
    if (ticks > 1 || (ticks == 0 && !board_.hosts().has_ended(pe))) continue;
    if (++ticks == 1) continue;
    inbox_.on_obituary(pe);
    if (board_.presence(pe) != Presence::kDied) continue;
    outbox_.tell_all({.kind = MessageKind::kObituary, .value = static_cast<std::uint64_t>(pe)});
  }
}

void Network::drive() {
  for (Clock::time_point next_tick = Clock::now() + kTick; !stopping_;) {
    // While another thread polls, events would only make the two fight for a core.
    const bool stand_by = polled_.exchange(false, std::memory_order_relaxed);
    const bool tick = Clock::now() >= next_tick;
    int events = -1;
    if (!stand_by || tick) {
      std::unique_lock lock(mutex_);
      if (!wire_) return;
      const bool busy = wire_->progress();
      if (tick) {
        next_tick = Clock::now() + kTick;
        watch_processes();
        announce_failure();
      }
      if (!busy && !stand_by) events = wire_->arm();
      driver_asleep_ = events >= 0;
      lock.unlock();
      if (busy) board_.doorbell(board_.pe()).ring();
      if (events < 0 && !stand_by) continue;
    }
    std::array<pollfd, 2> files = {{{wake_driver_.get(), POLLIN, 0}, {events, POLLIN, 0}}};
    ::poll(files.data(), files.size(), stand_by ? 1 : static_cast<int>(kTick.count()));
    if (eventfd_t count = 0; files[0].revents != 0) ::eventfd_read(wake_driver_.get(), &count);
  }
}

void Network::shut() {
  const std::lock_guard lock(mutex_);
  outbox_.attach(nullptr);
  inbox_.attach(nullptr);
  wire_.reset();
  outbox_.clear();
}

void Network::stop() {
  stopping_ = true;
  if (driver_.joinable()) {
    hand_over();
    driver_.join();
  }
  shut();
}

}  // namespace symfuse::detail
