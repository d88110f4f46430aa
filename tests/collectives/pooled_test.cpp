#include <algorithm>
#include <thread>

#include "support/jobs.h"

namespace symfuse::test {
namespace {

/// The PEs have unequal pools, on threads that they lend, which shows when a call uses them.
TEST(PooledCollectives, ProcessesUseTheirPoolsOnlyForLargeOnes) {
  std::string transport = "shm";
  const auto body = [&](InitOptions options) {
    options.threads = 2 + *options.pe;
    options.transport = transport;
    const Team world = init(options);
    int loops = 0;
    use_threads(world, [&](int /*threads*/, const std::function<void()>& work) {
      ++loops;
      const std::jthread other(work);
      work();
    });
    const auto symmetric = world.alloc<int>(4000002);
    std::vector<int> ordinary(symmetric.size());
    for (const int64_t count : {10002, 4000002}) {
      for (int* const memory : {ordinary.data(), symmetric.data()}) {
        const std::span all(memory, count);
        const int half = static_cast<int>(count / 2);
        const std::span own = all.subspan(int64_t{half} * world.pe(), half);
        const auto check = [&](std::span<int> out, const std::function<void()>& call, const auto& want) {
          for (int i = 0; i < count; ++i) all[i] = 2 * i + world.pe();
          const int before = loops;
          call();
          for (int i = 0; i < std::ssize(out); ++i) ASSERT_EQ(out[i], want(i));
          EXPECT_TRUE(count > 10002 ? loops > before || transport != "shm" : loops == before);
        };
        check(
            all, [&] { world.all_reduce(all, all); }, [](int i) { return 4 * i + 1; });
        check(
            own, [&] { world.reduce_scatter(own, all); }, [&](int i) { return 4 * (half * world.pe() + i) + 1; });
        check(
            all, [&] { world.all_gather(all, own); }, [&](int i) { return 2 * i + i / half; });
        check(
            all, [&] { world.all_to_all(all, all); },
            [&](int i) { return 2 * (half * world.pe() + i % half) + i / half; });
      }
    }
    world.close();
  };
  EXPECT_THAT(run_processes(2, body), testing::ElementsAre(0, 0));
  transport = "delayed";
  EXPECT_THAT(run_processes(2, body), testing::ElementsAre(0, 0));
}

/// The caller might be one of the lent threads, and a pool cannot wait for its own task.
TEST(PooledCollectives, OnlyTheThreadThatLentAPoolHasThemUseIt) {
  const auto body = [](Team& world) {
    int loops = 0;
    use_threads(world, [&](int /*threads*/, const std::function<void()>& work) { ++loops, work(); });
    std::vector<int> values(4000000, 1);
    std::jthread([&] { world.all_reduce(values, values); }).join();
    EXPECT_EQ(loops, 0);
    world.all_reduce(values, values);
    EXPECT_GT(loops, 0);
    EXPECT_EQ(std::ranges::count(values, 4), std::ssize(values));
  };
  run_threads(2, body, {.threads = 2});
}

}  // namespace
}  // namespace symfuse::test
