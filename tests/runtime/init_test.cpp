#include <arpa/inet.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "support/jobs.h"

namespace symfuse::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

int neighbours_number(const Team& world) {
  const auto inbox = world.alloc<int>(1);
  world.put(inbox, std::array{world.pe()}, (world.pe() + 1) % world.size());
  world.barrier();
  return inbox[0];
}

/// Connects to the test's own rendezvous, once it listens.
int connect_to(const std::string& rendezvous) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.sin_port = htons(std::stoi(rendezvous.substr(rendezvous.rfind(':') + 1)));
  for (;; std::this_thread::sleep_for(5ms)) {
    const int socket = ::socket(AF_INET, SOCK_STREAM, 0);
    if (socket < 0) continue;
    if (::connect(socket, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) return socket;
    ::close(socket);
  }
}

cpu_set_t affinity() {
  cpu_set_t cpus;
  ::sched_getaffinity(0, sizeof cpus, &cpus);
  return cpus;
}

auto count_entries(const char* folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); }

TEST(Init, PesStartInAnyOrderAndByName) {
  const auto body = [](InitOptions options) {
    options.rendezvous->replace(6, 9, "localhost");
    std::this_thread::sleep_for((2 - *options.pe) * 60ms);
    EXPECT_EQ(neighbours_number(init(options)), (*options.pe + 2) % 3);
  };
  EXPECT_THAT(run_processes(3, body), Each(0));
}

TEST(Init, AProcessHoldsJobsInTurnAndAtOnceAndKeepsNothingOfThem) {
  const auto body = [](const InitOptions& options) {
    const auto files = count_entries("/proc/self/fd");
    const cpu_set_t before = affinity();
    for (int turn = 0; turn < 3; ++turn) {
      const Team first = init(options);
      const Team second = init(options);
      EXPECT_EQ(neighbours_number(second), 1 - second.pe());
      EXPECT_EQ(neighbours_number(first), 1 - first.pe());
      first.close();
      EXPECT_EQ(neighbours_number(init({.pes = 1})), 0);
      EXPECT_EQ(neighbours_number(second), 1 - second.pe());
    }
    const cpu_set_t after = affinity();
    EXPECT_TRUE(CPU_EQUAL(&before, &after));
    EXPECT_EQ(count_entries("/proc/self/fd"), files);
  };
  EXPECT_THAT(run_processes(2, body), Each(0));
}

TEST(Init, PesTakeDifferentCoresInsideTheirMask) {
  if (machine_info().cores < 2) GTEST_SKIP() << "needs two cores";
  const cpu_set_t allowed = affinity();
  run_job(2, [&](Team& world) {
    const auto theirs = world.alloc<cpu_set_t>(1);
    const cpu_set_t mine = affinity();
    world.put(theirs, {&mine, 1}, 1 - world.pe());
    world.barrier();
    cpu_set_t common;
    CPU_AND(&common, &mine, theirs.data());
    EXPECT_EQ(CPU_COUNT(&common), 0);
    CPU_OR(&common, &mine, theirs.data());
    EXPECT_TRUE(CPU_EQUAL(&common, &allowed));
  });
  run_job(2, [&](Team&) { EXPECT_EQ(machine_info().hardware_threads, CPU_COUNT(&allowed)); }, {.bind = false});
}

TEST(Init, APeThatNeverStartsIsNamedByWhoeverRunsOutOfTime) {
  for (const int hasty : {0, 2}) {
    const auto body = [&](InitOptions options) {
      if (options.pe == 1) return;
      options.timeout = options.pe == hasty ? 700ms : 60s;
      expect_error([&] { init(options); }, ErrorCode::kTimeout, 1, {"init", "waiting for PE 1 at tcp://"});
    };
    EXPECT_THAT(run_processes(3, body), Each(0));
  }
  const InitOptions alone{.pe = 1, .pes = 2, .rendezvous = free_rendezvous(), .timeout = 100ms};
  expect_error([&] { init(alone); }, ErrorCode::kTimeout, 0, {"waiting for PE 0"});
}

TEST(Init, APeThatDiesAtTheRendezvousIsNamed) {
  for (const int victim : {0, 1}) {
    const auto body = [&](InitOptions options) {
      options.pes = 4;  // The fourth never comes, which keeps the others at the rendezvous.
      if (options.pe == victim) kill_self_after(500ms);
      expect_lost([&] { init(options); }, victim);
    };
    EXPECT_THAT(run_processes(3, body), ElementsAre(victim == 0 ? kKilled : 0, victim == 1 ? kKilled : 0, 0));
  }
}

TEST(Init, APeThatArrivesJustAfterADeathIsToldOfIt) {
  std::array<int, 2> lifeline{};
  ASSERT_EQ(::pipe(lifeline.data()), 0);
  const auto body = [&](const InitOptions& options) {
    char word = 0;
    if (options.pe == 1) {
      std::thread([&] {
        std::this_thread::sleep_for(500ms);
        EXPECT_EQ(::write(lifeline[1], &word, 1), 1);
        std::raise(SIGKILL);
      }).detach();
    } else if (options.pe == 2) {
      ASSERT_EQ(::read(lifeline[0], &word, 1), 1);
      std::this_thread::sleep_for(50ms);
    }
    expect_lost([&] { init(options); }, 1);
  };
  EXPECT_THAT(run_processes(3, body), ElementsAre(0, kKilled, 0));
}

TEST(Init, StrangersNeitherJoinNorStallTheJob) {
  const auto body = [](InitOptions options) {
    options.token = "secret";
    if (options.pe == 1) {
      for (int silent = 0; silent < 400; ++silent) connect_to(*options.rendezvous);  // More than may wait.
      const std::string garbage = "GET / HTTP/1.1\r\n\r\n";
      EXPECT_GT(::write(connect_to(*options.rendezvous), garbage.data(), garbage.size()), 0);
      InitOptions wrong = options;
      for (const auto& [token, reason] : {std::pair("guess", "SYMFUSE_TOKEN differs"), {"", "no SYMFUSE_TOKEN"}}) {
        wrong.token = token;
        expect_error([&] { init(wrong); }, ErrorCode::kInvalidArgument, {}, {"turned this PE away", reason});
      }
    }
    EXPECT_EQ(neighbours_number(init(options)), 1 - *options.pe);
  };
  EXPECT_THAT(run_processes(2, body), Each(0));
}

TEST(Init, WithoutATokenAnotherUserIsTurnedAwayByEitherSide) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can start a process as another user";
  constexpr uid_t kNobody = 65534;
  for (const int others_pe : {0, 1}) {
    std::array<int, 2> refusal{};
    ASSERT_EQ(::pipe(refusal.data()), 0);
    // The third process is the PE 1 of PE 0's user. It comes when the other has been turned away.
    const auto body = [&](InitOptions options) {
      const int process = *options.pe;
      if ((process == 1) == (others_pe == 1)) {
        ASSERT_EQ(::setuid(kNobody), 0);
      }
      options.pe = std::min(process, 1);
      options.pes = 2;
      char word = 0;
      if (process == 1) {
        expect_error([&] { init(options); }, ErrorCode::kInvalidArgument, {}, {"turned this PE away", "another user"});
        EXPECT_EQ(::write(refusal[1], &word, 1), 1);
        return;
      }
      EXPECT_TRUE(process == 0 || ::read(refusal[0], &word, 1) == 1);
      EXPECT_EQ(neighbours_number(init(options)), 1 - *options.pe);
    };
    EXPECT_THAT(run_processes(3, body), Each(0));
  }
}

TEST(Init, OfTwoPesWithOneNumberTheSecondIsTurnedAway) {
  std::array<int, 2> refusal{};
  ASSERT_EQ(::pipe(refusal.data()), 0);
  const auto body = [&](InitOptions options) {
    char word = 0;
    if (options.pe == 2) {  // It keeps the job at the rendezvous until then.
      ASSERT_EQ(::read(refusal[0], &word, 1), 1);
    }
    options.pe = options.pe == 3 ? 1 : options.pe;
    options.pes = 3;
    try {
      EXPECT_EQ(neighbours_number(init(options)), (*options.pe + 2) % 3);
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr("the number 1 is taken"));
      EXPECT_EQ(::write(refusal[1], &word, 1), 1);
    }
  };
  EXPECT_THAT(run_processes(4, body), Each(0));
}

TEST(Init, AMistakeOnOnePeIsAnErrorOnAll) {
  const auto expect_on_all = [](const std::function<void(InitOptions&)>& mistake, ErrorCode code,
                                const std::vector<std::string>& phrases) {
    const auto body = [&](InitOptions options) {
      if (options.pe == 1) mistake(options);
      expect_error([&] { init(options); }, code, 1, phrases);
    };
    EXPECT_THAT(run_processes(2, body), Each(0));
  };
  expect_on_all([](InitOptions& options) { options.pes = 3; }, ErrorCode::kMismatch, {"expects 2 PEs", "expects 3"});
  expect_on_all([](InitOptions& options) { options.workspace_bytes = 4096; }, ErrorCode::kMismatch,
                {"134217728", "4096"});
  expect_on_all([](InitOptions& options) { options.transport = "delayed"; }, ErrorCode::kMismatch,
                {"the transport is", "delayed on PE 1"});
  expect_on_all([](InitOptions& options) { options.trace = "/dev/null/t"; }, ErrorCode::kSystem, {"/dev/null/t"});
  expect_on_all([](auto&) { set_variable("SYMFUSE_ISA", "sse9"); }, ErrorCode::kInvalidArgument,
                {"SYMFUSE_ISA", "sse9"});
  expect_on_all([](auto&) { set_variable("SYMFUSE_THREADS", "2x"); }, ErrorCode::kInvalidArgument,
                {"SYMFUSE_THREADS", "2x"});
  for (const char* const ports : {"0", "9-8", "1-65536", "80-", "http"})
    expect_on_all([=](auto&) { set_variable("SYMFUSE_PORTS", ports); }, ErrorCode::kInvalidArgument,
                  {"SYMFUSE_PORTS", ports});
}

TEST(Init, BadIdentitiesAreNamed) {
  const auto refused = [](const InitOptions& options, const std::string& phrase) {
    expect_error([&] { init(options); }, ErrorCode::kInvalidArgument, {}, {phrase});
  };
  refused({.pes = 0}, "not 0");
  refused({.pe = 2, .pes = 2}, "PE 2 is out of range");
  refused({.pes = 2}, "needs SYMFUSE_PE");
  refused({.pe = 0, .pes = 2}, "needs SYMFUSE_RENDEZVOUS");
  refused({.pe = 0, .pes = 2, .rendezvous = "127.0.0.1:80"}, "expected tcp://host:port");
  refused({.pe = 0, .pes = 2, .rendezvous = "tcp://127.0.0.1:99999"}, "port from 1 to 65535");
  refused({.pe = 0, .pes = 2, .rendezvous = "tcp://0.0.0.0:8766"}, "needs SYMFUSE_TOKEN");
  refused({.timeout = -1s}, "-1 s");
}

TEST(Init, SettingsReadAsPeopleWriteThem) {
  const auto body = [](const InitOptions& options) {
    set_variable("SYMFUSE_WORKSPACE", std::array{"1572864", "1.5M", "1536 KiB\r", " 1.5mb"}[*options.pe]);
    set_variable("SYMFUSE_TIMEOUT", "12.5\r\n");
    set_variable("SYMFUSE_ISA", "Portable");
    set_variable("SYMFUSE_THREADS", "3");
    set_variable("SYMFUSE_BIND", "");
    const Team world = init(options);  // Unequal workspaces would be an error.
    EXPECT_EQ(world.timeout().count(), 12.5);
    EXPECT_EQ(world.isa(), "portable");
    EXPECT_EQ(world.threads(), 3);
  };
  EXPECT_THAT(run_processes(4, body), Each(0));
}

}  // namespace
}  // namespace symfuse::test
