#include "launcher.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <system_error>

#include <fmt/core.h>

#include "job/private_rendezvous.h"
#include "obituary.h"
#include "report.h"
#include "usage_error.h"

namespace symfuse::cli {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr const char* kSharedRendezvous = "tcp://127.0.0.1:8766";

/// Peers notice a lost PE within a fraction of this, and have the rest to say so.
constexpr auto kTimeToReport = 2s;
constexpr auto kTimeToTerminate = 1s;

[[noreturn]] void fail(const char* action) { throw std::system_error(errno, std::generic_category(), action); }

/// The children of one job. The signals that concern them are blocked, and taken one at a time.
class Supervisor {
 public:
  explicit Supervisor(Obituary& obituary) : obituary_(obituary) {
    std::signal(SIGCHLD, SIG_DFL);  // If our parent ignored it, we would get no exit statuses.
    sigemptyset(&watched_);
    for (const int signal : {SIGCHLD, SIGCONT, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}) {
      struct sigaction action {};
      ::sigaction(signal, nullptr, &action);
      if (action.sa_handler != SIG_IGN || signal == SIGINT) sigaddset(&watched_, signal);  // Respects nohup.
    }
    ::pthread_sigmask(SIG_BLOCK, &watched_, &before_);
  }

  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  ~Supervisor() {
    send_all(SIGKILL);
    for (const auto& [pid, pe] : running_) ::waitpid(pid, nullptr, 0);
    ::pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }

  void start(int pe, const std::function<int(int)>& body) {
    const pid_t parent = ::getpid();
    std::fflush(nullptr);
    const pid_t pid = ::fork();
    if (pid < 0) fail("cannot start a PE");
    if (pid > 0) {
      running_[pid] = pe;
      return;
    }
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(1);
    ::pthread_sigmask(SIG_SETMASK, &before_, nullptr);
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the body has ended its threads.
    std::exit([&]() noexcept { return body(pe); }());
  }

  Ending wait() {
    while (!running_.empty()) {
      siginfo_t info{};
      const timespec tick{0, 50'000'000};
      const int signal = ::sigtimedwait(&watched_, &info, &tick);
      if (signal > 0 && signal != SIGCHLD) pass_on(info);
      if (signal == SIGCHLD) reap(info.si_pid);  // The first to end, if several have.
      reap(-1);
      if (Clock::now() < escalate_at_) continue;
      send_all(escalation_);
      escalation_ = SIGKILL;
      escalate_at_ = Clock::now() + kTimeToTerminate;
    }
    return first_failure_;
  }

 private:
  void send_all(int signal) const {
    for (const auto& [pid, pe] : running_) ::kill(pid, signal);
  }

  void pass_on(const siginfo_t& info) {
    if (info.si_signo == SIGCONT) return send_all(SIGCONT);
    interrupted_ = info.si_signo;
    // A key at the terminal has reached the children already, since they share our process group.
    const bool from_keyboard = info.si_code == SI_KERNEL && info.si_signo != SIGHUP;
    if (!from_keyboard) send_all(info.si_signo);
    if (info.si_signo != SIGUSR1 && info.si_signo != SIGUSR2) send_all(SIGCONT);  // A stopped PE must hear it too.
  }

  void reap(pid_t which) {
    int status = 0;
    for (pid_t pid = 0; (pid = ::waitpid(which, &status, WNOHANG)) > 0;) {
      const auto child = running_.extract(pid);
      const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
      if (child.empty()) continue;
      obituary_.announce(child.mapped());
      if (status == 0 || first_failure_.status != 0) continue;
      first_failure_ = {child.mapped(), signal != 0 ? 128 + signal : WEXITSTATUS(status), signal,
                        signal != 0 && signal == interrupted_};
      escalate_at_ = Clock::now() + kTimeToReport;
      if (signal != 0 && !first_failure_.interrupted) {
        fmt::print(stderr, "symfuse: PE {} was killed by signal {} ({})\n", child.mapped(), signal,
                   ::strsignal(signal));  // NOLINT(concurrency-mt-unsafe): the launcher has one thread.
      }
    }
  }

  Obituary& obituary_;
  sigset_t watched_{};
  sigset_t before_{};
  std::map<pid_t, int> running_;
  Ending first_failure_;
  int interrupted_ = 0;
  Clock::time_point escalate_at_ = Clock::time_point::max();
  int escalation_ = SIGTERM;
};

}  // namespace

int count_local_pes(const MeetingFlags& flags, int pes) {
  if (flags.first_pe >= pes)
    throw UsageError("--first-pe is {}, but the job has {}", flags.first_pe, counted(pes, "PE"));
  return std::min(flags.local_pes.value_or(pes), pes - flags.first_pe);
}

void set_variable(const char* name, const std::string& value) {
  ::setenv(name, value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
}

Ending launch(const MeetingFlags& flags, int pes, const std::function<int(int)>& body) {
  const int count = count_local_pes(flags, pes);
  // A job that other commands join needs an address that they know, and can have only the environment's token.
  std::optional<llama::PrivateRendezvous> own;
  if (!flags.rendezvous && count == pes) own.emplace();
  const std::string rendezvous = own ? own->url() : flags.rendezvous.value_or(kSharedRendezvous);
  Obituary obituary;
  const auto run_pe = [&](int pe) {
    set_variable("SYMFUSE_PE", std::to_string(pe));
    set_variable("SYMFUSE_PES", std::to_string(pes));
    set_variable("SYMFUSE_RENDEZVOUS", rendezvous);
    set_variable("SYMFUSE_RUN", fmt::format("{}@{}", obituary.name(), rendezvous));
    if (own) set_variable("SYMFUSE_TOKEN", own->token());
    return body(pe);
  };
  Supervisor supervisor(obituary);
  for (int pe = flags.first_pe; pe < flags.first_pe + count; ++pe) supervisor.start(pe, run_pe);
  return supervisor.wait();
}

int become(std::vector<std::string> command, bool quiet) {
  std::vector<char*> argv(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) argv[i] = command[i].data();
  ::execvp(argv[0], argv.data());
  const int error = errno;
  if (!quiet) fmt::print(stderr, "symfuse: cannot run {}: {}\n", command[0], std::strerror(error));
  return error == ENOENT ? 127 : 126;
}

}  // namespace symfuse::cli
