#include "job/watchdog.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <mutex>

#include <fmt/core.h>

namespace symfuse::llama {
namespace {

/// A service manager signals all processes of a service, one after the other.
constexpr Seconds kTimeForSigtermToArrive{0.3};

/// How long a program may take over SIGTERM once it has lost a worker.
constexpr Seconds kTimeToShutDown{2};

constinit std::atomic<bool> has_had_sigterm = false;
constinit std::optional<struct sigaction> programs_handler;

/// Unlike `fmt::print`, this does not throw if standard error has been closed.
void say(std::string_view line) { std::fputs(fmt::format("symfuse: {}\n", line).c_str(), stderr); }

/// The server's handler of SIGTERM only asks its main thread to finish, which that cannot do while it waits for a
/// worker. So ours goes in front, once the program has installed one.
void listen_for_sigterm() {
  struct sigaction action {};
  if (programs_handler || ::sigaction(SIGTERM, nullptr, &action) != 0) return;
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  programs_handler = action;
  action.sa_flags |= SA_SIGINFO;
  action.sa_sigaction = [](int signal, siginfo_t* info, void* context) {
    has_had_sigterm = true;
    const struct sigaction& theirs = *programs_handler;
    (theirs.sa_flags & SA_SIGINFO) != 0 ? theirs.sa_sigaction(signal, info, context) : theirs.sa_handler(signal);
  };
  ::sigaction(SIGTERM, &action, nullptr);
}

[[noreturn]] void end_by_sigterm() {
  std::signal(SIGTERM, SIG_DFL);
  ::kill(::getpid(), SIGTERM);
  std::_Exit(128 + SIGTERM);  // The first process of a container survives a signal that it does not handle.
}

/// The words for a lost PE start with the call that noticed it, which means nothing to llama.cpp's user.
std::string_view cause_of(const Error& error) {
  const std::string_view words = error.what();
  const std::size_t name = words.find("PE ");
  return error.code() == ErrorCode::kPeerLost && name != std::string_view::npos ? words.substr(name) : words;
}

}  // namespace

void end_program(std::string_view reason) {
  static constinit std::mutex first_cause;
  first_cause.lock();
  say(fmt::format("{}, so the program ends", reason));
  std::_Exit(EXIT_FAILURE);  // Other threads are still using what `exit` would destroy.
}

EndOnSigterm::EndOnSigterm() {
  ::sigaction(SIGTERM, nullptr, &before_);
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { end_by_sigterm(); };
  action.sa_flags = SA_NODEFER;
  if (before_.sa_handler != SIG_IGN) ::sigaction(SIGTERM, &action, nullptr);
}

EndOnSigterm::~EndOnSigterm() { ::sigaction(SIGTERM, &before_, nullptr); }

Watchdog::Watchdog(const Team& world) : world_(world), heartbeat_(world) {
  if (world.size() > 1) thread_ = start_ticking([this] { look(); });
}

void Watchdog::check_job() const {
  try {
    heartbeat_.check_job();
  } catch (const Error& error) {
    if (!has_had_sigterm) std::this_thread::sleep_for(kTimeForSigtermToArrive);
    if (!has_had_sigterm) end_program(cause_of(error));
    throw std::runtime_error("the process is ending");
  }
}

void Watchdog::look() {
  listen_for_sigterm();
  try {
    check_job();
    for (const Heartbeat::Peer& worker : heartbeat_.beat()) judge(worker);
  } catch (const std::exception&) {
    // Either SIGTERM has come, or the job has failed just now and the next look ends the program.
    since_failure_ += kTick;
    if (since_failure_ >= kTimeToShutDown) end_by_sigterm();
  }
}

void Watchdog::judge(const Heartbeat::Peer& worker) {
  const Seconds limit = heartbeat_.limit();
  const Seconds to_name = std::min(kSilenceToName, limit / 2);
  if (has_had_sigterm && worker.silence >= std::min(kTimeToShutDown, limit)) {
    say(fmt::format("PE {} is silent, so SIGTERM ends the program at once", worker.pe));
    end_by_sigterm();
  } else if (worker.silence >= limit) {
    world_.abort(describe_silence(worker.pe, limit));  // So the other hosts' workers give the same reason.
  } else if (worker.silence >= to_name) {
    if (named_.insert(worker.pe).second) say(describe_silence(worker.pe, to_name));
  } else if (named_.erase(worker.pe) > 0) {
    say(fmt::format("PE {} answers again", worker.pe));
  }
}

}  // namespace symfuse::llama
