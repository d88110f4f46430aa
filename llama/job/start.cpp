#include "job/start.h"

#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <vector>

#include <fmt/core.h>

#include <symfuse/init.h>

#include "job/private_rendezvous.h"
#include "job/worker.h"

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
pid_t start_workers(const InitOptions& job, int count) {
  std::vector<std::string> words = {
      variable(kProgramVariable, "symfuse"),    "llama",
      fmt::format("--pes={}", job.pes.value()), "--first-pe=1",
      fmt::format("--local-pes={}", count),     fmt::format("--rendezvous={}", job.rendezvous.value())};
  std::vector<std::string> variables = {fmt::format("{}={}", kLeaderVariable, ::getpid())};
  if (job.token) variables.push_back("SYMFUSE_TOKEN=" + *job.token);
  for (char** each = environ; *each != nullptr; ++each) {
    if (!job.token || !std::string_view(*each).starts_with("SYMFUSE_TOKEN=")) variables.emplace_back(*each);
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

}  // namespace

Team start_job() {
  const int pes = std::stoi(variable(kPesVariable, "1"));
  const int local_pes = std::stoi(variable(kLocalPesVariable, "1"));
  InitOptions options{.pe = 0, .pes = pes};
  std::optional<PrivateRendezvous> own;
  if (pes > local_pes) {
    options.rendezvous = variable("SYMFUSE_RENDEZVOUS", "");
    fmt::print(stderr, "symfuse: waiting at {} for the PEs from {} on\n", *options.rendezvous, local_pes);
  } else if (pes > 1) {
    options.rendezvous = own.emplace().url();
    options.token = own->token();
  }
  if (local_pes == 1) {
    options.bind = false;  // llama.cpp's flags place its threads.
    return init(options);
  }

  const pid_t workers = start_workers(options, local_pes - 1);
  const auto joining = std::make_shared<bool>(true);
  options.interrupted = [=] { return *joining && ::waitpid(workers, nullptr, WNOHANG) != 0; };
  try {
    Team world = init(options);
    *joining = false;
    bring_other_threads();
    return world;
  } catch (const Error& error) {
    if (::waitpid(workers, nullptr, WNOHANG) == 0) ::kill(workers, SIGTERM);
    if (error.code() == ErrorCode::kInterrupted) throw std::runtime_error("the workers ended before they had joined");
    throw;
  }
}

}  // namespace symfuse::llama
