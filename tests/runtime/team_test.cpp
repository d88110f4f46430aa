#include <array>
#include <atomic>
#include <random>
#include <thread>

#include "support/jobs.h"

namespace symfuse::test {
namespace {

SYMFUSE_ON_EACH_TRANSPORT(Teams);

TEST_P(Teams, SplitOrdersByKeyAndLeavesOutNegativeColors) {
  run(5, [](Team& world) {
    const auto everyones = world.alloc<int>(1);
    const std::optional<Team> team = world.split(world.pe() == 2 ? -1 : world.pe() % 2, -world.pe());
    ASSERT_EQ(team.has_value(), world.pe() != 2);
    if (team) {
      const std::array members = world.pe() % 2 == 0 ? std::array{4, 0} : std::array{3, 1};
      EXPECT_EQ(team->size(), 2);
      EXPECT_EQ((std::array{team->job_pe(0), team->job_pe(1)}), members);
      const int peer = 1 - team->pe();
      const auto ours = team->alloc<int>(1 + world.pe() % 2);
      team->put(ours, std::array{world.pe()}, peer);
      team->put(everyones, std::array{world.pe()}, peer);
      team->barrier();
      EXPECT_EQ(ours[0], members[peer]);
      EXPECT_EQ(everyones[0], members[peer]);
      expect_error([&] { world.put(ours, std::array{1}, 2); }, ErrorCode::kInvalidArgument, {}, {"without PE 2"});
      EXPECT_EQ(team->split(team->pe())->job_pe(0), world.pe());
      team->close();
      expect_error([&] { team->barrier(); }, ErrorCode::kClosed, {}, {"team has been closed"});
    }
    world.close();
    expect_error([&] { world.quiet(); }, ErrorCode::kClosed, {}, {"job has been closed"});
  });
}

TEST_P(Teams, DisagreementShowsBothSidesAndTheNextCallWorks) {
  run(3, [](Team& world) {
    const bool odd_one = world.pe() == 1;
    const auto disagree = [&](const std::function<void()>& call, const std::vector<std::string>& phrases) {
      expect_error(call, ErrorCode::kMismatch, 1, phrases);
      EXPECT_EQ(world.alloc<int>(2).size(), 2);
    };
    disagree([&] { odd_one ? world.close() : world.barrier(); }, {"PE 0 called barrier()", "PE 1 called close()"});
    disagree([&] { world.alloc<int>(odd_one ? 11 : 10); }, {"count=10", "count=11"});
    disagree([&] { odd_one ? void(world.alloc<float>(4)) : void(world.alloc<int>(4)); }, {"floats", "signed integers"});
    disagree([&] { world.split(0, 0, {.workspace_bytes = odd_one ? 4096 : 8192}); }, {"4096", "8192"});
  });
}

TEST_P(Teams, ASecondCollectiveAtOnceThrowsButAnotherTeamsDoesNot) {
  run(2, [](Team& world) {
    const Team twin = *world.split(0);
    if (world.pe() == 1) {
      twin.barrier();
      world.barrier();
      return;
    }
    // PE 1 holds back the first barrier until the thread that was refused has gone through the twin's.
    std::atomic<int> refusals = 0;
    const auto attempt = [&] {
      try {
        world.barrier();
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), testing::HasSubstr("another thread is in a collective call"));
        ++refusals;
        twin.barrier();
      }
    };
    std::thread other(attempt);
    attempt();
    other.join();
    EXPECT_EQ(refusals, 1);
  });
}

TEST_P(Teams, BackToBackBarriersNeverShowStaleData) {
  const int calls = (std::string(GetParam()) == "shm" ? 100000 : 4000) / kSlowdown;
  run(3, [&](Team& world) {
    const auto slots = world.alloc<int>(2);
    std::mt19937 random(world.pe());
    for (int call = 0; call < calls; ++call) {
      if (random() % 500 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 600));
      world.put(slots.at(call % 2), std::array{call}, (world.pe() + 1) % 3);
      world.barrier();
      ASSERT_EQ(slots[call % 2], call);
    }
  });
}

TEST_P(Teams, AbortEndsEveryWaitWithItsReason) {
  run(3, [](Team& world) {
    const auto flag = world.alloc<int>(1);
    const auto call = [&] {
      if (world.pe() == 0) world.wait_until(flag, Compare::kEqual, 1);
      if (world.pe() == 2) {
        std::this_thread::sleep_for(200ms);
        world.abort("no {more} data");
      }
      world.barrier();
    };
    expect_error(call, ErrorCode::kAborted, 2, {"PE 2 aborted the job: no {more} data"});
    expect_error([&] { world.quiet(); }, ErrorCode::kAborted, 2, {"no {more} data"});
  });
}

TEST_P(Teams, RunThreadsRethrowsTheFirstCause) {
  const auto body = [](Team& world) {
    if (world.pe() == 1) throw std::domain_error("mine");
    world.barrier();
  };
  EXPECT_THROW(run(3, body), std::domain_error);
}

}  // namespace
}  // namespace symfuse::test
