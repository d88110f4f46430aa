#pragma once

#include <csignal>
#include <set>

#include "job/heartbeat.h"

namespace symfuse::llama {

/// Says why, and ends the process with status 1. It is for faults that would fail every later call: llama.cpp's
/// programs go on after those, and its server would even report good health.
[[noreturn]] void end_program(std::string_view reason);

/// While this lives, SIGTERM ends the process. A program's own handler may only set a flag, which nothing reads while
/// it waits for the other PEs to join.
class EndOnSigterm {
 public:
  EndOnSigterm();
  EndOnSigterm(const EndOnSigterm&) = delete;
  EndOnSigterm& operator=(const EndOnSigterm&) = delete;
  ~EndOnSigterm();

 private:
  struct sigaction before_ {};
};

/// PE 0's watch over the job. It ends the program when the job fails or a worker stays silent, and sees to it that
/// SIGTERM ends a program which is waiting for such a worker.
class Watchdog {
 public:
  /// Collective, with the workers' `Heartbeat`.
  explicit Watchdog(const Team& world);

  /// If the job has failed, this ends the program, or throws if SIGTERM is ending it already.
  void check_job() const;

 private:
  void look();
  void judge(const Heartbeat::Peer& worker);

  const Team world_;
  Heartbeat heartbeat_;
  std::set<int> named_;
  Seconds since_failure_{};
  std::jthread thread_;
};

}  // namespace symfuse::llama
