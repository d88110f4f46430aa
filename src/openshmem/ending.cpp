#include "openshmem/ending.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "openshmem/library.h"

namespace symfuse::openshmem {
namespace {

using namespace std::chrono_literals;

/// An exit reaches the other PEs as the reason of an abort: one of these, and the status that they take too.
constexpr std::string_view kGlobalExit = "it called shmem_global_exit with status ";
constexpr std::string_view kFailedExit = "it exited before shmem_finalize with status ";

std::atomic<bool> claimed{false};  ///< By the one thread that reports the end.
std::atomic<int> exit_status{EXIT_FAILURE};
thread_local bool in_exit = false;

/// Flushing waits for any thread that is blocked on a stream, as one that reads its input is, so it has a time limit.
[[noreturn]] void flush_and_stop() {
  detail::Port::start_thread("symfuse-exit", [] {
    std::this_thread::sleep_for(500ms);
    std::_Exit(exit_status);
  }).detach();
  std::fflush(nullptr);
  std::quick_exit(exit_status);  // It says goodbye to mpirun.
}

/// Returns on the first thread to come. The others give it time to exit, in case its handlers do not wait for them.
void claim_the_end() {
  if (!claimed.exchange(true)) return;
  if (!in_exit) std::this_thread::sleep_for(5s);
  flush_and_stop();
}

[[noreturn]] void leave() {
  if (std::exchange(in_exit, true)) flush_and_stop();
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only the thread that has claimed the end gets here.
  std::exit(exit_status);
}

bool take_status(std::string_view message, std::string_view reason) {
  const std::size_t found = message.find(reason);
  if (found == std::string_view::npos) return false;
  exit_status = static_cast<int>(std::strtol(std::string(message.substr(found + reason.size())).c_str(), nullptr, 10));
  return true;
}

void report(std::string_view message) {
  if (take_status(message, kGlobalExit)) return;
  take_status(message, kFailedExit);
  const std::string who = running != nullptr ? fmt::format("PE {}: ", running->pe) : "";
  std::fputs(fmt::format("symfuse: {}{}\n", who, message).c_str(), stderr);
}

}  // namespace

void end_with(const char* routine, const std::exception& error) {
  claim_the_end();
  const std::string prefix = fmt::format("{}: ", unprofiled(routine));
  const std::string message = (std::string_view(error.what()).starts_with(prefix) ? "" : prefix) + error.what();
  report(message);
  if (running != nullptr) running->world.abort(message);
  leave();
}

void exit_globally(const Team& world, int status) {
  claim_the_end();
  exit_status = status;
  std::fflush(stdout);  // A launcher may kill this PE as soon as another has exited.
  world.abort(fmt::format("{}{}", kGlobalExit, status));
  leave();
}

void abandon(const Team& world, int status) {
  claim_the_end();
  exit_status = status;
  world.abort(fmt::format("{}{}", kFailedExit, status));
}

bool is_ending() {
  if (claimed && !in_exit) claim_the_end();
  return claimed;
}

void note_exit() { in_exit = true; }

Watcher::Watcher(const detail::Port& port)
    : thread_(detail::Port::start_thread("symfuse-watch", [this, &port] { watch(port); })) {}

Watcher::~Watcher() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stopped_.notify_one();
  thread_.join();
}

// It polls: were it asleep on the PE's doorbell, every signal to this PE would cost a system call.
void Watcher::watch(const detail::Port& port) {
  try {
    while (nap()) port.check_job();
  } catch (const std::exception& error) {
    // A thread of the program's own should end it if one can: it names its routine, and may run the exit handlers.
    if (!nap() || claimed.exchange(true)) return;
    report(error.what());
    flush_and_stop();
  }
}

bool Watcher::nap() {
  std::unique_lock lock(mutex_);
  return !stopped_.wait_for(lock, 100ms, [&] { return stopping_; });
}

}  // namespace symfuse::openshmem
