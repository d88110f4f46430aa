// What is particular to PEs that reach each other through a network. The other suites run over it too.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <numeric>
#include <random>
#include <thread>

#include "support/properties.h"

namespace symfuse::test {
namespace {

using testing::Each;
using testing::ElementsAre;

Team join_over_network(InitOptions options) {
  options.transport = network_transport();
  options.threads = 3;  // And as many lanes.
  return init(options);
}

TEST(Network, GpuCallsAreRefusedAcrossHosts) {
  const auto body = [](Team& world) {
    expect_error([&] { world.alloc<int>(1, {Device::cuda()}); }, ErrorCode::kInvalidArgument, 0, {"several hosts"});
  };
  run_job(2, body, {.transport = network_transport()});
}

TEST(Network, RequestsAreServedWhileTheTargetComputesOrSleeps) {
  for (const bool sleeps : {false, true}) {
    const auto body = [&](Team& world) {
      const auto array = world.alloc<int>(1 << 20);
      const auto words = world.alloc<std::uint64_t>(2);
      EXPECT_EQ(world.peer_pointer(array, 1 - world.pe()), nullptr);
      if (world.pe() == 1) {  // It makes no call until all is done.
        while (__atomic_load_n(&words[1], __ATOMIC_ACQUIRE) == 0) {
          if (sleeps) std::this_thread::sleep_for(5ms);
        }
        return;
      }
      std::vector<int> sent(array.size());
      std::vector<int> back(array.size());
      std::iota(sent.begin(), sent.end(), 7);
      world.put(array, sent, 1);
      world.quiet();
      world.get(back, array, 1);
      EXPECT_EQ(back, sent);
      for (std::uint64_t i = 0; i < 5; ++i) EXPECT_EQ(world.atomic_add(words.at(0), 1, 1), i);
      world.signal(words.at(1), 1, SignalOp::kSet, 1);
    };
    run_job(2, body, {.transport = network_transport()});
  }
}

/// Long puts wait until they are fetched, or take other lanes, so the short ones behind them could land first.
TEST(Network, AFenceHoldsShortPutsBehindLongOnes) {
  const auto body = [](Team& world) {
    const auto array = world.alloc<int>(1 << 19);
    const auto flag = world.alloc<std::uint64_t>(1);
    std::vector<int> expected(array.size());
    std::mt19937 random(1);
    for (int round = 1; round <= 20; ++round) {
      for (int put = 0; put < 6; ++put) {
        const std::vector<int> values(1 << random() % 20, round * 10 + put);
        std::copy(values.begin(), values.end(), expected.begin());
        if (world.pe() == 0) world.put(array, values, 1);
        if (world.pe() == 0) world.fence();
      }
      if (world.pe() == 0) world.signal(flag, round, SignalOp::kSet, 1);
      if (world.pe() == 1) {
        world.wait_until(flag, Compare::kEqual, round);
        EXPECT_TRUE(std::equal(expected.begin(), expected.end(), array.begin()));
      }
      world.barrier();
    }
  };
  run_job(2, body, {.threads = 4, .transport = network_transport()});
}

TEST(Lanes, TransfersOfAnyLengthArriveWholeOnAnyNumberOfThem) {
  check_property(12, [] {
    const int threads = draw<int>(1, 5);
    std::vector<int64_t> lengths(8);
    for (int64_t& length : lengths) length = std::max<int64_t>(1, (int64_t{1} << draw(0, 20)) + draw(-110, 1));
    const int64_t all = std::reduce(lengths.begin(), lengths.end());
    const auto bytes_of_pe = [&](int pe) {
      std::vector<std::uint8_t> bytes(all);
      std::ranges::generate(bytes, std::minstd_rand(pe + 1));
      return bytes;
    };
    const auto body = [&](Team& world) {
      const auto array = world.alloc<std::uint8_t>(all);
      const int next = (world.pe() + 1) % world.size();
      const std::vector sent = bytes_of_pe(world.pe());
      for (int64_t first = 0; const int64_t length : lengths) {
        world.put_async(array.slice(first, length), std::span(sent).subspan(first, length), next);
        first += length;
      }
      world.barrier();
      EXPECT_TRUE(std::ranges::equal(array, bytes_of_pe((world.pe() + 2) % 3)));
      std::vector<std::uint8_t> back(all);
      world.get(back, array, next);
      EXPECT_TRUE(back == sent);
      world.barrier();
    };
    run_threads(3, body, {.threads = threads, .transport = "tls"});
  });
}

/// A connection changes its key after 16,384 records. A short put may wait for company, but not for another call.
TEST(Network, ManyShortMessagesArriveAndSoDoesALonePut) {
  const auto body = [](Team& world) {
    const auto words = world.alloc<std::uint64_t>(3);
    for (int i = 0; i < 20'000; ++i) world.signal(words.at(0), 1, SignalOp::kAdd, 1 - world.pe());
    world.wait_until(words.at(0), Compare::kEqual, 20'000);
    world.put(words.at(1), std::array<std::uint64_t, 1>{7}, 1 - world.pe());
    while (__atomic_load_n(&words[1], __ATOMIC_ACQUIRE) != 7) std::this_thread::sleep_for(1ms);
    world.barrier();
  };
  run_job(2, body, {.transport = network_transport()});
}

TEST(Network, ReadsFromADeadPeFailAndNameIt) {
  for (const bool atomic : {false, true}) {
    const auto body = [&](const InitOptions& options) {
      const Team world = join_over_network(options);
      const auto array = world.alloc<int>(1 << 20);
      if (world.pe() == 1) kill_self_after(20ms);
      std::vector<int> copy(array.size());
      const auto read = [&] {
        for (;;) atomic ? void(world.atomic_fetch(array.at(0), 1)) : world.get(copy, array, 1);
      };
      expect_lost(read, 1);
    };
    EXPECT_THAT(run_processes(2, body), ElementsAre(0, kKilled));
  }
}

TEST(Network, ATransferToAStoppedPeEndsAtTheDeadlineAndADestructorSooner) {
  for (const bool waits : {true, false}) {
    const auto body = [&](const InitOptions& options) {
      const std::vector<char> data(32 << 20);
      const Team world = join_over_network(options);
      const auto array = world.alloc<char>(std::ssize(data));
      const auto pid = world.alloc<int>(1);
      if (world.pe() == 1) world.put(pid, std::array{::getpid()}, 0);
      world.barrier();
      if (world.pe() == 1) return void(::pause());
      ::kill(pid[0], SIGSTOP);
      world.put_async(array, data, 1);
      if (!waits) return;  // The timeout is half an hour.
      world.set_timeout(300ms);
      expect_error([&] { world.quiet(); }, ErrorCode::kTimeout, 1, {"0.3 s", "PE 1"});
    };
    EXPECT_THAT(run_processes(2, body), ElementsAre(0, kKilled));
  }
}

TEST(Network, MemoryThatItsOwnerHasDroppedIsNeitherWrittenNorRead) {
  const auto body = [](const InitOptions& options) {
    const Team world = join_over_network(options);
    std::optional<Team> team = world.split(0);
    Symmetric<char> array = team->alloc<char>(1 << 20);
    if (world.pe() == 1) array = {}, team.reset();
    world.barrier();
    std::vector<char> data(1 << 20, 1);
    if (world.pe() == 0) team->put(array, data, 1), team->put(array, std::span(data).first(1), 1);
    world.barrier();
    const auto read = [&] { world.pe() == 0 ? team->get(data, array, 1) : world.barrier(); };
    expect_error(read, ErrorCode::kPeerLost, 1, {"PE 1 has dropped"});
  };
  EXPECT_THAT(run_processes(2, body), Each(0));
}

TEST(Network, WhatAPeSentArrivesAfterItHasReturned) {
  const auto body = [](const InitOptions& options) {
    const std::vector<char> data(16 << 20, 5);
    const Team world = join_over_network(options);
    const auto array = world.alloc<char>(std::ssize(data));
    const auto flag = world.alloc<std::uint64_t>(1);
    if (world.pe() == 1) return world.put_signal(array, data, flag, 1, SignalOp::kSet, 0);
    world.wait_until(flag, Compare::kEqual, 1);
    EXPECT_TRUE(std::equal(data.begin(), data.end(), array.begin()));
    expect_error([&] { world.barrier(); }, ErrorCode::kPeerLost, 1, {"PE 1 left the job"});
  };
  EXPECT_THAT(run_processes(2, body), Each(0));
}

TEST(Network, UcxLeavesSignalsAndTheEnvironmentAsTheyWere) {
  const auto body = [](InitOptions options) {
    const auto handlers = [] {
      std::vector<void (*)(int)> all;
      for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGHUP}) {
        struct sigaction action {};
        ::sigaction(signal, nullptr, &action);
        all.push_back(action.sa_handler);
      }
      return all;
    };
    const auto before = handlers();
    set_variable("UCX_VFS_ENABLE", "no");
    options.transport = "ucx";
    init(options).close();
    EXPECT_EQ(handlers(), before);
    EXPECT_STREQ(std::getenv("UCX_VFS_ENABLE"), "no");
    EXPECT_EQ(std::getenv("UCX_HANDLE_ERRORS"), nullptr);
  };
  EXPECT_THAT(run_processes(2, body), Each(0));
}

}  // namespace
}  // namespace symfuse::test
