#include "job/heartbeat.h"

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <limits>
#include <utility>

#include <fmt/core.h>

#include "job/blocked_signals.h"

namespace symfuse::llama {
namespace {

/// A longer gap between two beats means that this process was stopped, and its peers probably with it.
constexpr Seconds kLongestGap{0.5};

/// Until the beats start, the library's deadline has to stand in for them.
Seconds adopt_limit(const Team& world) {
  const Seconds limit = default_silence_limit().value_or(world.timeout());
  world.set_timeout(limit);
  return limit.count() > 0 ? limit : Seconds(std::numeric_limits<double>::infinity());
}

}  // namespace

std::optional<Seconds> default_silence_limit() {
  const auto is_chosen = [](const Setting& setting) { return setting.name == "SYMFUSE_TIMEOUT" && setting.value; };
  return std::ranges::any_of(settings(), is_chosen) ? std::nullopt : std::optional(Seconds(60));
}

Heartbeat::Heartbeat(const Team& world)
    : world_(world), limit_(adopt_limit(world)), beats_(world.alloc<std::uint64_t>(world.size())) {
  world_.set_timeout(Seconds(0));
  for (int pe = 0; pe < world_.size(); ++pe) {
    if ((pe == 0) != (world_.pe() == 0)) peers_.push_back({pe});
  }
}

std::span<const Heartbeat::Peer> Heartbeat::beat() {
  const auto now = std::chrono::steady_clock::now();
  const Seconds gap = std::min<Seconds>(now - std::exchange(last_beat_, now), kLongestGap);
  for (Peer& peer : peers_) {
    const std::uint64_t beats = world_.atomic_fetch(beats_.at(peer.pe), world_.pe());
    peer.silence = std::exchange(peer.beats, beats) == beats ? peer.silence + gap : Seconds(0);
    // More beats would only pile up behind a cut link. Those under way restart the exchange when they arrive.
    if (peer.silence < kSilenceToName) world_.signal(beats_.at(world_.pe()), 1, SignalOp::kAdd, peer.pe);
  }
  return peers_;
}

void Heartbeat::check_job() const {
  // Nobody writes a PE's own word, and testing a condition that is false looks for lost PEs.
  world_.test(beats_.at(world_.pe()), Compare::kNotEqual, 0);
}

std::string describe_silence(int pe, Seconds length) {
  return fmt::format("PE {} has been silent for {:g} s", pe, length.count());
}

std::jthread start_ticking(std::function<void()> step) {
  const BlockedSignals for_the_thread;
  return std::jthread([step = std::move(step)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any alarm;
    while (!alarm.wait_for(lock, stop, kTick, [&] { return stop.stop_requested(); })) step();
  });
}

}  // namespace symfuse::llama
