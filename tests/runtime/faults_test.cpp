// PEs here are real processes, which really die.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <ctime>
#include <thread>

#include "support/jobs.h"

namespace symfuse::test {
namespace {

using testing::Each;
using testing::ElementsAre;

/// Runs `survivor` on PEs 0 and 2, after PE 1 has run `victim`.
std::vector<int> lose_pe_1(const std::function<void(Team&)>& victim,
                           const std::function<void(Team&, const Symmetric<int>&)>& survivor) {
  return run_processes(3, [&](const InitOptions& options) {
    Team world = init(options);
    const auto flag = world.alloc<int>(1);
    if (world.pe() == 1) return victim(world);
    expect_lost([&] { survivor(world, flag); }, 1);
    expect_lost([&] { world.barrier(); }, 1);
  });
}

void die(Team& /*world*/) { std::raise(SIGKILL); }

TEST(Faults, DeadPeerFailsEveryKindOfWait) {
  const std::vector<std::function<void(Team&, const Symmetric<int>&)>> waits = {
      [](Team& world, auto&) { world.barrier(); },
      [](Team& world, auto&) { world.alloc<int>(1 << 20); },
      [](Team& world, auto&) { world.split(0); },
      [](Team& world, auto&) { world.close(); },
      [](Team& world, auto& flag) { world.wait_until(flag, Compare::kEqual, 1); },
      [](Team& world, auto& flag) {
        while (!world.test(flag, Compare::kEqual, 1)) std::this_thread::yield();
      },
  };
  for (const auto& wait : waits) EXPECT_THAT(lose_pe_1(die, wait), ElementsAre(0, kKilled, 0));
}

TEST(Faults, PeerKilledAtAnyMomentIsNamed) {
  for (int delay = 0; delay < 30; ++delay) {
    const auto churn = [](Team& world) {
      for (;;) world.split(0)->alloc<int>(1);
    };
    const auto victim = [&](Team& world) {
      kill_self_after(delay * 137us);
      churn(world);
    };
    EXPECT_THAT(lose_pe_1(victim, [&](Team& world, auto&) { churn(world); }), ElementsAre(0, kKilled, 0));
  }
}

TEST(Faults, AForkedChildNeitherHidesADeathNorFakesOne) {
  const auto victim = [](Team& world) {
    if (::fork() == 0) {
      std::this_thread::sleep_for(3s);
      ::_exit(0);
    }
    die(world);
  };
  EXPECT_THAT(lose_pe_1(victim, [](Team& world, auto&) { world.barrier(); }), ElementsAre(0, kKilled, 0));

  const auto fork_and_drop = [](const InitOptions& options) {
    std::optional<Team> world = init(options);
    if (world->pe() == 1 && ::fork() == 0) {
      world.reset();
      ::_exit(0);
    }
    if (world->pe() == 1) ::wait(nullptr), std::this_thread::sleep_for(100ms);
    world->close();
  };
  EXPECT_THAT(run_processes(2, fork_and_drop), Each(0));
}

TEST(Faults, AForkedChildIsRefusedAndTheJobGoesOn) {
  run_job(2, [](Team& world) {
    const auto word = world.alloc<std::uint64_t>(1);
    std::vector<int> term = {world.pe() + 1};
    if (world.pe() == 0 && ::fork() == 0) {
      term[0] = 100;
      const std::vector<std::function<void()>> calls = {
          [&] { world.all_reduce(term, term); },
          [&] { world.atomic_add(word, 1, 1); },
          [&] { world.signal(word, 1, SignalOp::kAdd, 1); },
          [&] { world.quiet(); },
          [&] { world.close(); },
      };
      for (const auto& call : calls) expect_error(call, ErrorCode::kClosed, {}, {"forked from PE 0"});
      world.abort("the child's own trouble");
      init({.pes = 1}).barrier();
      ::_exit(testing::Test::HasFailure() ? 1 : 0);
    }
    int status = 0;
    if (world.pe() == 0) ::wait(&status);
    EXPECT_EQ(status, 0);
    world.all_reduce(term, term);
    EXPECT_EQ(term[0], 3);
    EXPECT_EQ(word[0], 0);
  });
}

TEST(Faults, PeerThatReturnsEarlyIsNamed) {
  EXPECT_THAT(lose_pe_1([](Team&) {}, [](Team& world, auto&) { world.barrier(); }), Each(0));
}

TEST(Faults, PeerThatLeavesAfterItsLastCallIsNotBlamed) {
  const auto body = [](const InitOptions& options) {
    const Team world = init(options);
    const auto flag = world.alloc<std::uint64_t>(1);
    world.barrier();
    if (world.pe() == 1) world.signal(flag, 1, SignalOp::kSet, 0);
    if (world.pe() == 1) ::_exit(0);
    std::this_thread::sleep_for(10ms);
    EXPECT_EQ(world.wait_until(flag, Compare::kEqual, 1), 1);
  };
  EXPECT_THAT(run_processes(2, body), Each(0));
}

TEST(Faults, StoppedPeersAreNamedAtTheDeadline) {
  const auto body = [](const InitOptions& options) {
    const Team world = init(options);
    if (world.pe() % 2 == 1) std::raise(SIGSTOP);
    if (world.pe() == 2) world.set_timeout(500ms);
    expect_error([&] { world.barrier(); }, ErrorCode::kTimeout, 1, {"barrier", "0.5 s", "PEs 1 and 3"});
  };
  EXPECT_THAT(run_processes(4, body), ElementsAre(0, kKilled, 0, kKilled));
}

TEST(Faults, AnInterruptEndsEveryKindOfWait) {
  InitOptions alone{.pe = 1, .pes = 2, .rendezvous = free_rendezvous(), .interrupted = [] { return true; }};
  expect_error([&] { init(alone); }, ErrorCode::kInterrupted, {}, {"interrupted"});
  alone.pe = 0;
  expect_error([&] { init(alone); }, ErrorCode::kInterrupted, {}, {"interrupted"});

  const auto body = [](InitOptions options) {
    bool interrupted = false;
    options.interrupted = [&] { return interrupted; };
    const Team world = init(options);
    const auto flag = world.alloc<int>(1);
    const auto wait = [&] { world.wait_until(flag, Compare::kEqual, 1); };
    if (world.pe() == 1) return expect_error(wait, ErrorCode::kInterrupted, 0, {"barrier: PE 0: interrupted"});
    interrupted = true;
    expect_error(wait, ErrorCode::kInterrupted, {}, {"interrupted"});
    expect_error([&] { world.barrier(); }, ErrorCode::kInterrupted, 0, {"barrier: PE 0: interrupted"});
  };
  EXPECT_THAT(run_processes(2, body), Each(0));
}

TEST(Faults, ARefusalStandsInForAnyCall) {
  run_job(3, [](Team& world) {
    const auto call = [&] { world.pe() == 1 ? world.refuse("barrier", "{bad} input") : world.barrier(); };
    expect_error(call, ErrorCode::kInvalidArgument, 1, {"barrier: PE 1: {bad} input"});
    world.barrier();
  });
}

TEST(Faults, QueuedCopiesEndBeforeTheThrow) {
  const auto body = [](const InitOptions& options) {
    const Team world = init(options);
    const auto array = world.alloc<char>(64 << 20);
    if (world.pe() == 1) return world.barrier();
    std::vector<char> copy(array.size(), 1);
    world.get_async(copy, array, 1);
    EXPECT_THROW(world.put(array, copy, 7), Error);
    EXPECT_EQ(copy.back(), 0);
    world.barrier();
  };
  EXPECT_THAT(run_processes(2, body), Each(0));
}

TEST(Faults, AShortageOnOnePeIsAnErrorOnAll) {
  run_job(2, [](Team& world) {
    const rlimit small{1 << 22, 1 << 22};
    if (world.pe() == 0) ::setrlimit(RLIMIT_FSIZE, &small);
    expect_error([&] { world.alloc<char>(1 << 24); }, ErrorCode::kOutOfMemory, 0,
                 {"bytes of shared memory", "(ulimit -f) of 4194304"});
    EXPECT_EQ(world.alloc<char>(1).size(), 1);
  });
}

TEST(Faults, IdlePesUseUnderTwoPercentOfACore) {
  const auto body = [](Team& world) {
    const auto array = world.alloc<char>(1 << 20);
    world.put_async(array, std::vector<char>(1 << 10), 0);
    world.get_async({array.data(), 1 << 17}, array.slice(1 << 17, 1 << 17), world.pe());
    world.barrier();
    const std::clock_t before = std::clock();
    if (world.pe() == 0) std::this_thread::sleep_for(1s);
    world.barrier();
    EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 50);
  };
  run_job(2, body);
  run_job(8, body);
}

}  // namespace
}  // namespace symfuse::test
