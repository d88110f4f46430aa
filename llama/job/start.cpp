#include "job/start.h"

#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <charconv>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <utility>
#include <vector>

#include <fmt/core.h>
#include <omp.h>

#include <symfuse/info.h>
#include <symfuse/init.h>
#include <symfuse/threads.h>

#include "job/heartbeat.h"
#include "job/private_rendezvous.h"
#include "job/variables.h"
#include "job/watchdog.h"

namespace symfuse::llama {
namespace {

std::string variable(const char* name, const char* otherwise) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

/// They get a session of their own, since llama.cpp's programs take Ctrl-C to mean less than "end". Nor do they hold on
/// to the server's sockets.
pid_t start_workers(const InitOptions& job, int count, const KernelFiles& kernels) {
  std::vector<std::string> words = {job_plan().symfuse_program,
                                    "llama",
                                    fmt::format("--pes={}", job.pes.value()),
                                    "--first-pe=1",
                                    fmt::format("--local-pes={}", count),
                                    fmt::format("--backend={}", kernels.backend.native()),
                                    fmt::format("--ggml={}", kernels.ggml.native()),
                                    fmt::format("--rendezvous={}", job.rendezvous.value())};
  const std::string token = fmt::format("{}=", kTokenVariable);
  std::vector<std::string> variables = {fmt::format("{}={}", kLeaderVariable, ::getpid()), token + job.token.value()};
  for (char** each = environ; *each != nullptr; ++each) {
    if (!std::string_view(*each).starts_with(token)) variables.emplace_back(*each);
  }

  sigset_t no_signals;
  sigemptyset(&no_signals);
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setsigmask(&attributes, &no_signals);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
  posix_spawn_file_actions_t files;
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  ::posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
  ::posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  pid_t pid = 0;
  const int error = ::posix_spawnp(&pid, words[0].c_str(), &files, &attributes, pointers_to(words).data(),
                                   pointers_to(variables).data());
  ::posix_spawn_file_actions_destroy(&files);
  ::posix_spawnattr_destroy(&attributes);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot run " + words[0]);
  return pid;
}

/// `init` has moved this thread to PE 0's cores. The program's other threads follow it.
void bring_other_threads() {
  std::array<cpu_set_t, 8> cpus{};
  if (::sched_getaffinity(0, sizeof cpus, cpus.data()) != 0) return;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task"))
    ::sched_setaffinity(std::stoi(thread.path().filename()), sizeof cpus, cpus.data());
}

std::vector<std::string> own_command() {
  std::ifstream command("/proc/self/cmdline");
  std::vector<std::string> words;
  for (std::string word; std::getline(command, word, '\0');) words.push_back(word);
  return words;
}

/// `symfuse llama` has looked at its own command, but a script in between may have added to that.
void check_nothing_places_threads() {
  if (const std::optional<std::string> setting = setting_that_places_threads(own_command())) {
    throw std::runtime_error(
        fmt::format("{} would move threads onto the workers' cores: drop it, or run one PE on this host", *setting));
  }
}

/// Runs `init` beside the command that has started this host's `workers`.
Team join_with(pid_t workers, InitOptions options) {
  struct Joining {
    std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();
    bool has_spoken = false;  ///< About whom it waits for.
    bool is_over = false;
  };
  const int pes = options.pes.value();
  const auto joining = std::make_shared<Joining>(Joining{.has_spoken = pes > job_plan().local_pes});
  options.interrupted = [=] {
    if (joining->is_over) return false;
    const bool is_late = std::chrono::steady_clock::now() - joining->start > kSilenceToName;
    if (is_late && !std::exchange(joining->has_spoken, true))
      fmt::print(stderr, "symfuse: still waiting for {} to join\n", pes == 2 ? "PE 1" : "the workers");
    return ::waitpid(workers, nullptr, WNOHANG) != 0;
  };
  try {
    Team world = init(options);
    joining->is_over = true;
    return world;
  } catch (const Error& error) {
    if (::waitpid(workers, nullptr, WNOHANG) == 0) ::kill(workers, SIGTERM);
    if (error.code() == ErrorCode::kInterrupted) throw std::runtime_error("the workers ended before they had joined");
    throw;
  }
}

std::optional<double> read_gpu_share() {
  const std::string text = variable("SYMFUSE_GPU_SHARE", "");
  if (text.empty() || text == "auto") return std::nullopt;
  double share = -1;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, share).ptr == end && share >= 0 && share <= 1) return share;
  throw std::runtime_error(fmt::format("SYMFUSE_GPU_SHARE is '{}', expected auto or a number from 0 to 1", text));
}

JobPlan read_plan() {
  // LLVM's OpenMP reads OMP_THREAD_LIMIT only at its first call.
  [[maybe_unused]] const volatile int limit = omp_get_thread_limit();
  const std::string command = variable(kCommandVariable, "symfuse");
  return {.pes = std::stoi(variable(kPesVariable, "1")),
          .local_pes = std::stoi(variable(kLocalPesVariable, "1")),
          .cores = machine_info().cores,
          .symfuse_program = command.substr(0, command.find('\n')),
          .rendezvous = variable("SYMFUSE_RENDEZVOUS", ""),
          .token = variable(kTokenVariable, ""),
          .gpu_share = read_gpu_share(),
          .devices = device_settings(own_command())};
}

}  // namespace

const JobPlan& job_plan() {
  static const JobPlan plan = read_plan();
  return plan;
}

void prepare_to_start_jobs() {
  if (job_plan().local_pes > 1) undo_openmp_binding();
}

Team start_job(const KernelFiles& files) {
  const EndOnSigterm while_joining;
  prepare_to_start_jobs();
  const JobPlan& plan = job_plan();
  InitOptions options{.pe = 0, .pes = plan.pes};
  std::optional<PrivateRendezvous> own;
  if (plan.pes > plan.local_pes) {
    options.rendezvous = plan.rendezvous;
    options.token = plan.token;
    fmt::print(stderr, "symfuse: waiting at {} for the PEs from {} on\n", plan.rendezvous, plan.local_pes);
  } else if (plan.pes > 1) {
    options.rendezvous = own.emplace().url();
    options.token = own->token();
    options.timeout = default_silence_limit();  // Nobody has to start these by hand.
  }
  if (plan.local_pes == 1) {
    options.bind = false;  // llama.cpp's flags place its threads.
    return init(options);
  }

  check_nothing_places_threads();
  Team world = join_with(start_workers(options, plan.local_pes - 1, files), options);
  bring_other_threads();
  return world;
}

}  // namespace symfuse::llama
