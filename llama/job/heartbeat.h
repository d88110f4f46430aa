#pragma once

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include <symfuse/symfuse.h>

namespace symfuse::llama {

/// How long a PE may be silent, unless the user has set SYMFUSE_TIMEOUT.
std::optional<Seconds> default_silence_limit();

/// A silent PE is named after this long, or halfway to a limit that is nearer.
inline constexpr Seconds kSilenceToName{5};

/// Shows whether PE 0 and each worker still hear each other. The beats come from a thread that does nothing else, so a
/// PE that computes or sleeps is not silent. That tells more than the library's deadlines, which it turns off.
class Heartbeat {
 public:
  struct Peer {
    int pe;
    Seconds silence{};  ///< Without the time in which this process was stopped itself.
    std::uint64_t beats = 0;
  };

  /// Collective.
  explicit Heartbeat(const Team& world);

  /// Infinite if there is none.
  Seconds limit() const { return limit_; }

  /// Sends a beat and counts those that came: from all workers on PE 0, and from PE 0 on a worker. Throws if the job
  /// has failed.
  std::span<const Peer> beat();

  /// Throws if the job has failed or lost a PE. Any thread may ask.
  void check_job() const;

 private:
  const Team world_;
  const Seconds limit_;
  const Symmetric<std::uint64_t> beats_;  ///< By sender.
  std::vector<Peer> peers_;
  std::chrono::steady_clock::time_point last_beat_ = std::chrono::steady_clock::now();
};

/// "PE 1 has been silent for 60 s".
std::string describe_silence(int pe, Seconds length);

inline constexpr std::chrono::milliseconds kTick{100};

/// A thread that calls `step` at every tick, and takes none of the program's signals.
std::jthread start_ticking(std::function<void()> step);

}  // namespace symfuse::llama
