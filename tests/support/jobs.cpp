#include "support/jobs.h"

#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <system_error>
#include <thread>

namespace symfuse::test {

void set_variable(const char* name, const char* value) {
  value != nullptr ? ::setenv(name, value, 1) : ::unsetenv(name);  // NOLINT(concurrency-mt-unsafe)
}

std::string free_rendezvous() {
  const int socket = ::socket(AF_INET, SOCK_STREAM, 0);
  if (socket < 0) throw std::system_error(errno, std::generic_category());
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t length = sizeof address;
  EXPECT_EQ(::bind(socket, reinterpret_cast<sockaddr*>(&address), length), 0);
  EXPECT_EQ(::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &length), 0);
  ::close(socket);
  return "tcp://127.0.0.1:" + std::to_string(ntohs(address.sin_port));
}

std::vector<int> run_processes(int pes, const std::function<void(InitOptions)>& body) {
  const std::string rendezvous = free_rendezvous();
  std::vector<pid_t> pids;
  std::fflush(nullptr);
  for (int pe = 0; pe < pes; ++pe) {
    pids.push_back(::fork());
    if (pids.back() != 0) continue;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::alarm(240);  // A hang ends as a signal that no test expects.
    EXPECT_NO_THROW(body({.pe = pe, .pes = pes, .rendezvous = rendezvous})) << "on PE " << pe;
    std::fflush(nullptr);
    ::_exit(testing::Test::HasFailure() ? 1 : 0);
  }
  std::vector<int> statuses(pes);
  // Reaping comes last, so the PEs must tell a zombie from a living peer.
  for (const pid_t pid : pids) {
    siginfo_t info{};
    ::waitid(P_PID, pid, &info, WEXITED | WSTOPPED | WNOWAIT);
  }
  for (int pe = 0; pe < pes; ++pe) {
    int status = 0;
    ::kill(pids[pe], SIGKILL);
    ::waitpid(pids[pe], &status, 0);
    statuses[pe] = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  }
  return statuses;
}

void run_job(int pes, const std::function<void(Team&)>& body, const InitOptions& options) {
  const auto join = [&](const InitOptions& identity) {
    InitOptions mine = options;
    mine.pe = identity.pe;
    mine.pes = identity.pes;
    mine.rendezvous = identity.rendezvous;
    Team world = init(mine);
    body(world);
    world.close();
  };
  EXPECT_THAT(run_processes(pes, join), testing::Each(0));
}

const char* network_transport() {
  const char* const transport = std::getenv("SYMFUSE_TRANSPORT");
  return transport != nullptr && std::string_view(transport) == "ucx" ? "ucx" : "tls";
}

std::string name_in_tests(const std::string& transport) {
  return transport == network_transport() ? "network" : transport;
}

bool is_over_network() {
  const char* const transport = std::getenv("SYMFUSE_TRANSPORT");
  const testing::TestInfo* const test = testing::UnitTest::GetInstance()->current_test_info();
  if (test != nullptr && test->value_param() != nullptr) return std::string_view(test->name()).ends_with("/network");
  return transport != nullptr && name_in_tests(transport) == "network";
}

void kill_self_after(std::chrono::microseconds delay) {
  std::thread([=] {
    std::this_thread::sleep_for(delay);
    std::raise(SIGKILL);
  }).detach();
}

void expect_error(const std::function<void()>& call, ErrorCode code, std::optional<int> pe,
                  const std::vector<std::string>& phrases) {
  try {
    call();
    ADD_FAILURE() << "no error, expected one with " << testing::PrintToString(phrases);
  } catch (const Error& error) {
    EXPECT_EQ(static_cast<int>(error.code()), static_cast<int>(code)) << error.what();
    EXPECT_EQ(error.pe(), pe) << error.what();
    for (const std::string& phrase : phrases) EXPECT_THAT(error.what(), testing::HasSubstr(phrase));
  }
}

void expect_lost(const std::function<void()>& call, int pe) {
  const auto start = std::chrono::steady_clock::now();
  expect_error(call, ErrorCode::kPeerLost, pe, {"PE " + std::to_string(pe)});
  EXPECT_LT(std::chrono::steady_clock::now() - start, 2s);
}

}  // namespace symfuse::test
