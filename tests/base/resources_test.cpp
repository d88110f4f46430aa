#include "base/resources.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include <gtest/gtest.h>

namespace symfuse::detail {
namespace {

/// A mock of /proc and /sys.
class Resources : public testing::Test {
 protected:
  void SetUp() override { write("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 1 kB\nMemAvailable: 8000 kB\n"); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  const std::filesystem::path root_ = testing::TempDir() + "symfuse-resources-" + std::to_string(::getpid());
};

TEST_F(Resources, WithoutLimitsTheMachineCounts) {
  write("proc/self/cgroup", "0::/a\n");
  write("sys/fs/cgroup/a/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/a/memory.max", "max\n");
  EXPECT_EQ(cpu_quota(root_), std::nullopt);
  EXPECT_EQ(available_memory(root_), 8000 * 1024);
}

TEST_F(Resources, TheTightestAncestorCounts) {
  write("proc/self/cgroup", "0::/a/b\n");
  write("sys/fs/cgroup/a/b/cpu.max", "400000 100000\n");
  write("sys/fs/cgroup/a/cpu.max", "150000 100000\n");
  write("sys/fs/cgroup/a/memory.max", "5000\n");
  write("sys/fs/cgroup/a/memory.current", "4000\n");
  write("sys/fs/cgroup/a/memory.stat", "anon 1\ninactive_file 300\nactive_file 200\n");
  EXPECT_EQ(cpu_quota(root_), 1.5);
  EXPECT_EQ(available_memory(root_), 1500);
}

TEST_F(Resources, TheLimitThatThrottlesCountsLikeTheOneThatKills) {
  write("proc/self/cgroup", "0::/a\n");
  write("sys/fs/cgroup/a/memory.current", "1000\n");
  write("sys/fs/cgroup/a/memory.high", "3000\n");
  for (const auto& [max, available] : {std::pair("max", 2000), {"5000", 2000}, {"2500", 1500}}) {
    write("sys/fs/cgroup/a/memory.max", max);
    EXPECT_EQ(available_memory(root_), available) << max;
  }
  write("sys/fs/cgroup/a/memory.current", "3500\n");
  EXPECT_EQ(available_memory(root_), 0);
}

TEST_F(Resources, CacheThatHasYetToBeWrittenIsNotFree) {
  write("proc/self/cgroup", "0::/a\n");
  write("sys/fs/cgroup/a/memory.max", "5000\n");
  write("sys/fs/cgroup/a/memory.current", "4000\n");
  write("sys/fs/cgroup/a/memory.stat", "shmem 900\nfile_dirty 300\nfile_writeback 100\ninactive_file 700\n");
  EXPECT_EQ(available_memory(root_), 1300);

  write("proc/self/cgroup", "3:memory:/\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n");
  write("sys/fs/cgroup/memory/memory.stat", "total_dirty 300\ntotal_writeback 200\ntotal_active_file 700\n");
  EXPECT_EQ(available_memory(root_), 1200);
}

TEST_F(Resources, TheLimitOfAnAncestorThatAContainerHidesCounts) {
  write("proc/self/cgroup", "3:memory:/pod/1\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  write("sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit 5000\n");
  EXPECT_EQ(available_memory(root_), 4000);
}

TEST_F(Resources, AVersion1ContainerSeesItsGroupAtTheRoot) {
  write("proc/self/cgroup", "5:cpuset:/x\n4:cpu,cpuacct:/docker/1\n3:memory:/docker/1\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  EXPECT_EQ(cpu_quota(root_), 2.0);
  EXPECT_EQ(available_memory(root_), 4000);
}

}  // namespace
}  // namespace symfuse::detail
