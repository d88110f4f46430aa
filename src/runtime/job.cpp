#include "runtime/job.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/openmp.h"
#include "base/resources.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/isa.h"
#include "runtime/inquiry.h"
#include "runtime/transport/network/network_transport.h"
#include "runtime/transport/network/wire_choice.h"

namespace symfuse::detail {
namespace {

using namespace std::chrono_literals;

/// Instruction sets round differently, so all PEs use the same one.
const KernelTable& agree_on_kernels(Bootstrap& peers, const Tuning& tuning) {
  IsaSet common = usable_isas(tuning.isa);
  for (const IsaSet theirs : peers.all_gather(common)) common &= theirs;
  const KernelTable* kernels = nullptr;
  peers.together([&] { kernels = &select_kernels(common); });
  return *kernels;
}

/// The PEs of a machine that were given the same CPUs share them out. One that its launcher placed apart keeps what it
/// has.
Seat take_seat(Bootstrap& peers, const Hosts& hosts, const Tuning& tuning) {
  const CpuSet allowed = usable_cpus();
  const std::vector<CpuSet> all_allowed = peers.all_gather(allowed);
  int here = 0;
  int parts = 0;
  int turn = 0;
  for (int pe = 0; pe < peers.size(); ++pe) {
    if (!hosts.same_machine(pe)) continue;
    ++here;
    if (pe == peers.rank()) turn = parts;
    if (all_allowed[pe] == allowed) ++parts;
  }

  expect_pes_on_this_machine(here);

  Seat seat;
  seat.usable = allowed;
  seat.is_confined_by_openmp = allowed != CpuSet::of_thread();
  peers.together([&] { seat.share = Topology(allowed).shares(parts, here)[tuning.core_share.value_or(turn) % parts]; });
  seat.threads = tuning.threads.value_or(seat.share.threads);
  seat.bind = tuning.bind;

  struct Claim {
    CpuSet cpus;
    int threads;
    int64_t l3;
  };
  const std::vector<Claim> claims =
      peers.all_gather(Claim{seat.share.cpus, seat.threads, seat.share.locality.caches.l3});
  seat.fewest_threads = std::ranges::min(claims, {}, &Claim::threads).threads;
  seat.least_l3 = std::ranges::min(claims, {}, &Claim::l3).l3;
  int rivals = 0;
  int everyone = 0;
  for (int pe = 0; pe < peers.size(); ++pe) {
    if (!hosts.same_machine(pe)) continue;
    rivals += claims[pe].cpus.intersects(seat.share.cpus) ? claims[pe].threads : 0;
    everyone += claims[pe].threads;
  }
  const bool has_room = rivals <= std::ssize(seat.share.cores) && everyone <= cpu_quota().value_or(everyone);
  seat.spin = has_room ? Spin::kOwnCore : Spin::kSharedCore;
  return seat;
}

/// A worker gets a core of its own only if the PE fills its share. Otherwise two jobs would pick the same cores.
void place_worker(const Seat& seat, int index) {
  if (!seat.bind) {
    if (seat.is_confined_by_openmp) seat.usable.bind();
    return;
  }
  const bool pin = seat.spin == Spin::kOwnCore && seat.threads == std::ssize(seat.share.cores);
  (pin && index > 0 ? seat.share.cores[index] : seat.share.cpus).bind();
}

std::unique_ptr<Network> open_network(Bootstrap& peers, Board& board, const Identity& identity, const Tuning& tuning,
                                      const Seat& seat) {
  if (board.hosts().others().empty()) return nullptr;
  return std::make_unique<Network>(peers, board,
                                   choose_wire(peers, board.hosts(), identity, tuning, seat.fewest_threads),
                                   Network::Options{seat.spin, identity.timeout, identity.interrupted});
}

std::unique_ptr<Transport> make_transport(const Tuning& tuning, Board& board, Network* network) {
  std::unique_ptr<Transport> shm = make_shm_transport(board);
  if (network != nullptr) return make_network_transport(std::move(shm), *network);
  return tuning.transport == "delayed" ? make_delayed_transport(std::move(shm), board.pe()) : std::move(shm);
}

std::unique_ptr<Trace> open_trace(Bootstrap& peers, const Tuning& tuning) {
  std::unique_ptr<Trace> trace;
  peers.together([&] {
    if (!tuning.trace.empty()) trace = std::make_unique<Trace>(tuning.trace, peers.rank());
  });
  return trace;
}

PeSet still_awaited(const Wait& wait, int own_pe) {
  PeSet pes;
  for (int index = 0; index < std::ssize(wait.pes); ++index) pes[wait.pes[index]] = wait.awaited(index);
  return pes.reset(own_pe);
}

}  // namespace

Job::Job(Bootstrap& peers, const Identity& identity, const Tuning& tuning, std::shared_ptr<Mapper> mapper)
    : mapper_(std::move(mapper)),
      interrupted_(identity.interrupted),
      interrupted_computing_(tuning.interrupted_computing),
      kernels_(agree_on_kernels(peers, tuning)),
      trace_(open_trace(peers, tuning)),
      hosts_(peers, tuning.transport == "tls" || tuning.transport == "ucx"),
      reads_directly_(tuning.direct_reads),
      seat_(take_seat(peers, hosts_, tuning)),
      binding_(seat_.bind ? std::make_optional<Binding>(seat_.share.cpus, seat_.usable) : std::nullopt),
      board_(peers, hosts_, *mapper_),
      network_(open_network(peers, board_, identity, tuning, seat_)),
      transport_(make_transport(tuning, board_, network_.get())),
      copy_engine_(*transport_, trace_.get(), [this] { place_worker(seat_, 0); }),
      pool_(
          seat_.threads, seat_.spin, [this](int index) { place_worker(seat_, index); }, seat_.share.locality),
      multiplier_(std::make_unique<Multiplier>(pool_)) {}

Job::~Job() {
  if (!closed_) close(std::uncaught_exceptions() > exceptions_at_start_ ? Presence::kUnwound : Presence::kLeft);
}

/// OpenMP may have bound its threads to another PE's cores, and does so anew for each thread that it starts.
void Job::borrow_threads(ForkJoin fork_join) {
  if (!binding_ || !fork_join) return pool_.borrow(std::move(fork_join));
  pool_.borrow([&binding = *binding_, lent = std::move(fork_join)](int threads, const std::function<void()>& body) {
    lent(threads, [&] {
      binding.add_thread_once();
      body();
    });
  });
}

void Job::bind_thread() {
  if (binding_) binding_->add_thread();
}

std::unique_ptr<Segment> Job::make_segment(Bootstrap& peers, std::span<const int> members, std::span<const int> pes,
                                           int64_t bytes, std::string_view purpose, Completion completion) {
  std::vector<int> nearby;
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (hosts_.is_neighbour(pes[i])) nearby.push_back(members[i]);
  }
  SharedSlices slices = share_memory(peers, nearby, bytes, purpose, *mapper_);
  std::unique_ptr<Segment> segment;
  const auto make = [&](std::uint64_t id) {
    segment = std::make_unique<Segment>(std::move(slices), pes, board_, id, completion);
  };
  if (!network_) {
    if (!members.empty()) make(0);
    return segment;
  }
  const std::vector<std::uint64_t> ids = peers.all_gather(++segments_made_ * kMaxPes + pe());
  peers.together([&] {
    if (members.empty()) return;
    make(ids[members.front()]);
    network_->expose(segment->id(), segment->share_local(), segment->size());
  });
  return segment;
}

void Job::settle() {
  drain_local_transfers();
  network_ ? network_->settle() : transport_->quiet();
}

bool Job::sleep_until(FunctionRef<bool()> ready, const Wait& wait, Sleepers::Entry& sleeper) {
  const Deadline deadline(wait.timeout, &interrupted_);
  if (network_) network_->hand_over();
  // Signals and failures ring the doorbell. The naps are for what does not: plain stores, and deaths.
  for (auto nap = 1ms; !ready(); nap = std::min(2 * nap, 32ms)) {
    check_usable();
    check_presence(wait);
    sleeper.awaits(still_awaited(wait, pe()));
    try {
      if (deadline.passed()) return ready();
    } catch (...) {
      quiet();  // The caller's buffers may not outlive the exception.
      throw;
    }
    board_.doorbell(pe()).sleep([&] { return ready() || board_.failed(); }, deadline.nap(nap));
  }
  return true;
}

/// Returns true if the wait ends meanwhile. This PE goes on showing it, since others run out of time at the same
/// moment.
bool Job::blame(FunctionRef<bool()> ready, const Wait& wait, Sleepers::Entry& sleeper) {
  const Inquiry inquiry(board_);
  if (network_) network_->ask_for_waits();
  const auto all_have_answered = [&] { return inquiry.follow(still_awaited(wait, pe())).is_final; };
  sleep_until(all_have_answered, {wait.call, wait.pes, wait.awaited, Inquiry::kTimeToAnswer}, sleeper);
  const PeSet missing = still_awaited(wait, pe());
  if (ready()) return true;
  const Inquiry::Findings findings = inquiry.follow(missing);
  const std::string words = wait.failure.empty()
                                ? fmt::format("{}: timed out after {} s", wait.call, wait.timeout.count())
                                : std::string(wait.failure);
  fail({ErrorCode::kTimeout, fmt::format("{} waiting for {}", words, findings.describe()), findings.first()});
}

void Job::check_presence(const Wait& wait) {
  for (int index = 0; index < std::ssize(wait.pes); ++index) {
    const int peer = wait.pes[index];
    if (peer == pe() || !wait.awaited(index)) continue;
    const Presence presence = board_.presence(peer);
    // It may have sent what we wait for just before it went, so look again.
    if (presence == Presence::kPresent || !wait.awaited(index)) continue;
    fail(peer_lost(wait.call, peer, presence));
  }
}

bool Job::presence_check_due() {
  const Clock::time_point now = Clock::now();
  if (now < next_presence_check_.load(std::memory_order_relaxed)) return false;
  next_presence_check_.store(now + 20ms, std::memory_order_relaxed);
  return true;
}

void Job::fail(const Error& error) {
  board_.fail(error);
  throw_unusable();
}

void Job::throw_unusable() {
  if (is_in_forked_child()) {
    detail::fail(ErrorCode::kClosed, "this process was forked from PE {}, and cannot use its job; it may start its own",
                 pe());
  }
  quiet();  // The caller's buffers may not outlive the exception.
  if (closed_) throw Error(ErrorCode::kClosed, "the job has been closed");
  throw board_.failure();
}

void Job::close(Presence how) {
  drain_local_transfers();
  network_ ? network_->leave(how) : transport_->quiet();
  closed_ = true;
  board_.leave(how);
  if (binding_) binding_->release();
  if (trace_) trace_->append_to_file();
}

}  // namespace symfuse::detail
