#include "base/thread_pool.h"

#include <sched.h>

#include <numeric>
#include <stdexcept>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace symfuse::detail {
namespace {

TEST(ThreadPool, RunsEveryTaskOnceForCallersThatTakeTurns) {
  ThreadPool pool(4);
  const auto loops = [&] {
    for (int64_t count = 0; count < 300; ++count) {
      std::vector<int> runs(count);
      pool.parallel_for(count, [&](int64_t task, std::byte* scratch) {
        ++runs[task];
        scratch[0] = std::byte{1};  // ThreadSanitizer objects if two threads share it.
      });
      ASSERT_THAT(runs, testing::Each(1));
    }
  };
  std::thread other(loops);
  loops();
  other.join();
}

TEST(ThreadPool, CrewsOnSeveralNodesCoverRunsAndTilesOnce) {
  Locality locality;
  for (int core = 0; core < 50; ++core) locality.node_of_core.push_back(core < 40 ? 3 : 1);
  ThreadPool pool(40, Spin::kSharedCore, {}, locality);
  ASSERT_EQ(pool.nodes().size(), 2);
  EXPECT_EQ(pool.nodes()[1].number, 1);
  EXPECT_EQ(pool.nodes()[1].seats.count, 8);
  for (int64_t count = 0; count < 3000; count += 1 + count / 8) {
    std::vector<int> runs(count);
    pool.parallel_runs(count, 7, [&](Range items, std::byte* /*scratch*/) {
      EXPECT_LE(items.count, 7);
      for (int64_t i = items.first; i < items.end(); ++i) ++runs[i];
    });
    ASSERT_THAT(runs, testing::Each(1));

    const int64_t height = count % 50;
    std::vector<int> cells(height * count);
    pool.parallel_tiles(height, count, 100, [&](Range rows, Range columns, std::byte* /*scratch*/) {
      EXPECT_EQ(columns.first % 64, 0);
      for (int64_t i = 0; i < rows.count * columns.count; ++i)
        ++cells[(rows.first + i / columns.count) * count + columns.first + i % columns.count];
    });
    ASSERT_THAT(cells, testing::Each(1));
  }
}

TEST(ThreadPool, ABorrowedThreadGetsTheScratchOfItsCore) {
  const auto scratch_on_core = [](int core) {
    ThreadPool pool(4, Spin::kSharedCore, {}, {{0, 0, 0, 0}, std::vector<int>(CPU_SETSIZE, core), {}});
    pool.borrow([](int /*threads*/, const std::function<void()>& body) { std::jthread first(body); });
    std::byte* callers = nullptr;
    std::byte* borrowed = nullptr;
    pool.parallel_for(1, [&](int64_t /*task*/, std::byte* scratch) { callers = scratch; });
    pool.parallel_for(2, [&](int64_t /*task*/, std::byte* scratch) { borrowed = scratch; });
    return (borrowed - callers) / ThreadPool::kScratchBytes;
  };
  for (const int core : {0, 1, 3}) EXPECT_EQ(scratch_on_core(core), core);
}

TEST(ThreadPool, RethrowsAndStaysUsable) {
  ThreadPool pool(3);
  EXPECT_THROW(pool.parallel_for(100, [](int64_t, std::byte*) { throw std::range_error("task"); }), std::range_error);
  std::atomic<int64_t> covered = 0;
  pool.parallel_ranges(1000, 7, [&](Range range, std::byte* /*scratch*/) { covered += range.count; });
  EXPECT_EQ(covered, 1000);
}

TEST(ThreadPool, RunsOnBorrowedThreadsAndThenOnItsOwnAgain) {
  ThreadPool pool(3);
  int regions = 0;
  const auto loop = [&] {
    std::vector<int> runs(200);
    pool.parallel_for(std::ssize(runs), [&](int64_t task, std::byte* scratch) {
      ++runs[task];
      scratch[0] = std::byte{1};
    });
    EXPECT_THAT(runs, testing::Each(1));
  };
  loop();
  pool.borrow([&](int threads, const std::function<void()>& body) {
    ++regions;
    std::vector<std::jthread> others(threads - 1);
    for (std::jthread& other : others) other = std::jthread(body);
    body();
  });
  loop();
  pool.borrow({});
  loop();
  EXPECT_EQ(regions, 1);
}

TEST(ThreadPool, ALoopEndsEvenIfItsLenderThrows) {
  ThreadPool pool(3);
  std::atomic<int> runs = 0;
  const auto loop = [&] { pool.parallel_for(50, [&](int64_t /*task*/, std::byte* /*scratch*/) { ++runs; }); };
  pool.borrow([](int /*threads*/, const std::function<void()>& /*body*/) { throw std::runtime_error("no threads"); });
  EXPECT_THROW(loop(), std::runtime_error);
  EXPECT_EQ(runs, 50);
  pool.borrow({});
  loop();
  EXPECT_EQ(runs, 100);
}

}  // namespace
}  // namespace symfuse::detail
