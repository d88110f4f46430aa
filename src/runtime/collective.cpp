#include "runtime/collective.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

/// The tag of a PE whose check failed. A signature's tag is odd.
constexpr std::uint64_t kRefused = 2;

/// Beside a call that moves more than this, a barrier costs little.
constexpr int64_t kLockstepHalf = kMiB;

}  // namespace

Collective::Collective(Group& group, std::string_view name, const Subject& subject)
    : Bootstrap(group.rank(), group.size()),
      group_(group),
      mailbox_(group.mailbox_),
      name_(name),
      tracer_{group.job().trace(), subject} {}

void Collective::run(Group& group, std::string_view name, const Subject& subject, FunctionRef<void(Collective&)> body) {
  group.check_usable();
  const Interruptible interruptible = group.job().interruptible();
  require(!group.busy_.exchange(true, std::memory_order_acquire),
          "{}: another thread is in a collective call on this team; give each thread its own, from split()", name);
  const auto release = [](Group* held) { held->busy_.store(false, std::memory_order_release); };
  const std::unique_ptr<Group, decltype(release)> turn(&group, release);
  Collective call(group, name, subject);
  const Traced traced(call.tracer_, Activity::kCall, name);
  try {
    body(call);
    call.finish_sends();
  } catch (...) {
    const Error error = current_error();
    // A PE that is alone leaves nobody waiting, and whoever presses Ctrl-C wants to keep their model.
    const bool is_harmless = call.size() == 1 && error.code() == ErrorCode::kInterrupted;
    if (!call.agreed_ && !is_harmless) group.job().fail(attribute(error, name, group.job().pe()));
    group.job().quiet();  // The caller's buffers may not outlive the exception.
    if (is_harmless) group.mailbox_.drop_own_signals();
    throw;
  }
}

void Collective::open(FunctionRef<void(Signature&)> check) {
  Signature signature(name_);
  std::optional<Error> error;
  try {
    check(signature);
  } catch (...) {
    error = attribute(current_error(), name_, job().pe());
  }
  const std::uint64_t tag = error ? kRefused : signature.hash() | 1;
  exchange(tag, signature.payload(), signature.part());
  for (int peer = 0; peer < size(); ++peer) {
    if (error || mailbox_.tag(peer) != tag) throw_verdict(signature, error);
  }
}

void Collective::open_alike(bool are_alike, FunctionRef<void(Signature&)> check) {
  in_lockstep_ = are_alike && size() > 1 && group_.locksteps_ > 0;
  if (!in_lockstep_) return open(check);
  Signature signature(name_);
  check(signature);
  own_payload_ = const_cast<std::byte*>(signature.payload().data());
}

void Collective::together(FunctionRef<void()> step) {
  open([&](Signature& /*signature*/) { step(); });
}

/// All ranks saw the same tags, so all come here, and can take one more exchange to put the matter into words.
void Collective::throw_verdict(const Signature& signature, const std::optional<Error>& error) {
  int refused = -1;
  int different = -1;
  for (int peer = size() - 1; peer >= 0; --peer) {
    if (mailbox_.tag(peer) == kRefused) refused = peer;
    if (mailbox_.tag(peer) != mailbox_.tag(0)) different = peer;
  }
  const ErrorRecord mine(error ? *error : Error(ErrorCode::kMismatch, signature.to_string()));
  exchange(0, std::as_bytes(std::span(&mine, 1)));
  if (refused >= 0) refuse(payload_as<ErrorRecord>(refused).to_error());
  const int pe = group_.pes()[different];
  refuse({ErrorCode::kMismatch,
          fmt::format("PEs disagree: PE {} called {}, and PE {} called {}", group_.pes()[0],
                      payload_as<ErrorRecord>(0).message, pe, payload_as<ErrorRecord>(different).message),
          pe});
}

void Collective::refuse(const Error& error) {
  agreed_ = true;
  throw Error(error);
}

void Collective::all_gather_bytes(std::span<std::byte> all, std::span<const std::byte> mine) {
  for (std::size_t done = 0; done < mine.size(); done += longest_payload()) {
    const auto part = mine.subspan(done, std::min<std::size_t>(mine.size() - done, longest_payload()));
    exchange(0, part);
    for (int peer = 0; peer < size(); ++peer) std::memcpy(&all[peer * mine.size() + done], payload(peer), part.size());
  }
}

void Collective::exchange(std::uint64_t tag, std::span<const std::byte> payload, const std::optional<PartFor>& part) {
  own_payload_ = nullptr;
  part ? mailbox_.scatter(tag, payload, *part) : mailbox_.broadcast(tag, payload);
  wait_for_all([&](int peer) { return mailbox_.arrived(peer); });
}

void Collective::finish_reading(std::span<const std::byte> payload) {
  std::atomic_thread_fence(std::memory_order_acquire);  // The reads come before the look at the board.
  job().check_usable();
  exchange(0, payload);
}

void Collective::send(int rank, Address dest, std::span<const std::byte> source) {
  if (source.empty()) return;
  const int pe = group_.pes()[rank];
  if (!job().transport().start_put(pe, dest, source)) job().transport().put(pe, dest, source);
}

void Collective::send_to_all(Channel channel, FunctionRef<Address(int)> dest,
                             FunctionRef<std::span<const std::byte>(int)> part) {
  // Each PE starts with the next one, so that they do not all write to the same peer at once.
  for (int step = 1; step < size(); ++step) {
    const int peer = (rank() + step) % size();
    mailbox_.send_and_signal(channel, peer, dest(peer), part(peer));
  }
  mailbox_.signal(channel, rank());
}

/// It reports nothing: if a transfer fails, so does the job, and the next wait says so.
void Collective::finish_sends() {
  if (!group_.is_mapped()) job().transport().finish_started();
}

void Collective::signal_all(Channel channel) {
  for (int step = 1; step <= size(); ++step) mailbox_.signal(channel, (rank() + step) % size());
}

void Collective::await_all(Channel channel) {
  await(channel, [](int /*rank*/) { return true; });
}

void Collective::await(Channel channel, FunctionRef<bool(int)> sends) {
  Interruptible::poll();  // The waits of a long collective are each too short to sleep.
  wait_for_all([&](int peer) { return !sends(peer) || mailbox_.pending(channel, peer) > 0; });
  for (int peer = 0; peer < size(); ++peer) {
    if (sends(peer)) mailbox_.consume(channel, peer);
  }
}

void Collective::wait_for_all(FunctionRef<bool(int)> arrived) {
  int next = 0;
  const auto all_arrived = [&] {
    while (next < size() && arrived(next)) ++next;
    return next == size();
  };
  const auto awaited = [&](int peer) { return !arrived(peer); };
  job().await(all_arrived, {name_, group_.pes(), awaited, group_.patience(), tracer_.subject});
}

void Collective::check_peers(FunctionRef<bool(int)> is_unfinished) {
  job().check_usable();
  Interruptible::poll();
  if (job().presence_check_due()) job().check_presence({name_, group_.pes(), is_unfinished});
}

std::unique_ptr<Segment> Collective::make_segment(int64_t bytes, std::string_view purpose, Completion completion) {
  std::vector<int> everyone(size());
  std::iota(everyone.begin(), everyone.end(), 0);
  return job().make_segment(*this, everyone, group_.pes(), bytes, purpose, completion);
}

int64_t Collective::workspace_room(int64_t least) {
  const int64_t limit = group_.workspace_limit();
  if (least <= limit) return limit;
  refuse(
      {ErrorCode::kInvalidArgument,
       fmt::format("{}: its smallest round needs {} bytes of workspace, and the team has {}; raise SYMFUSE_WORKSPACE",
                   name_, least, limit)});
}

/// Without an opening, peers may still be reading the last call's half. They have left the half before that, since this
/// PE has heard from each of them in the last call.
Address Collective::lockstep_half() {
  std::unique_ptr<Segment>& halves = group_.lockstep_halves_;
  if (!halves) halves = make_segment(2 * kLockstepHalf, "the team's workspace", Completion::kByReader);
  return {halves.get(), group_.lockstep_turns_++ % 2 * kLockstepHalf};
}

Address Collective::workspace(int64_t bytes) {
  if (in_lockstep_ && bytes <= kLockstepHalf) return lockstep_half();
  if (in_lockstep_) barrier();
  std::unique_ptr<Segment>& segment = group_.workspace_;
  if (!segment || segment->size() < bytes) {
    job().quiet();
    segment.reset();
    const auto doubled = static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(std::max(bytes, kMiB))));
    segment = make_segment(std::min(doubled, group_.workspace_limit()), "the team's workspace", Completion::kByReader);
  }
  return {segment.get(), 0};
}

}  // namespace symfuse::detail
