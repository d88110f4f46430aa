#include <algorithm>
#include <array>
#include <random>

#include "support/jobs.h"

namespace symfuse::test {
namespace {

SYMFUSE_ON_EACH_TRANSPORT(Heap);

TEST_P(Heap, ArraysStayApartAndZeroedHoweverPesDropThem) {
  run(3, [](Team& world) {
    std::mt19937 shared(1);
    std::mt19937 own(world.pe());
    std::vector<std::pair<Symmetric<int>, int>> live;
    for (int stamp = 1; stamp <= 300; ++stamp) {
      auto array = world.alloc<int>(static_cast<int64_t>(shared() % (stamp % 10 == 0 ? 400000 : 3000)));
      ASSERT_EQ(reinterpret_cast<std::uintptr_t>(array.data()) % 64, 0);
      ASSERT_EQ(std::count(array.begin(), array.end(), 0), array.size());
      world.barrier();
      world.put(array, std::vector<int>(array.size(), stamp), (world.pe() + 1) % 3);
      world.barrier();
      live.emplace_back(std::move(array), stamp);
      if (live.size() < 12) continue;
      const auto victim = live.begin() + static_cast<int>(own() % live.size());
      ASSERT_EQ(std::count(victim->first.begin(), victim->first.end(), victim->second), victim->first.size());
      live.erase(victim);
    }
  });
}

TEST_P(Heap, MemoryIsReusedOnlyOnceEveryPeHasDroppedIt) {
  run(2, [](Team& world) {
    auto first = world.alloc<int>(100);
    const int* address = first.data();
    if (world.pe() == 0) first = {};
    const auto second = world.alloc<int>(100);
    EXPECT_NE(second.data(), address);
    first = {};
    EXPECT_EQ(world.alloc<int>(100).data(), address);
  });
}

TEST_P(Heap, NeighbouringHolesMerge) {
  run(2, [](Team& world) {
    std::array arrays = {world.alloc<char>(64), world.alloc<char>(64), world.alloc<char>(64), world.alloc<char>(64)};
    const char* address = arrays[0].data();
    for (const int i : {0, 2, 1}) {
      arrays[i] = {};
      world.alloc<char>(1000);
    }
    EXPECT_EQ(world.alloc<char>(192).data(), address);
  });
}

TEST_P(Heap, AbsurdSizesAreQuickErrorsThatNameThem) {
  run(2, [](Team& world) {
    expect_error([&] { world.alloc<char>(int64_t{1} << 50); }, ErrorCode::kOutOfMemory, 0,
                 {"1125899906842624 bytes", "1 PiB"});
    expect_error([&] { world.alloc<double>(INT64_MAX / 2); }, ErrorCode::kOutOfMemory, 0,
                 {"4611686018427387903 elements"});
    expect_error([&] { world.alloc<int>(world.pe() == 1 ? -3 : 3); }, ErrorCode::kInvalidArgument, 1, {"-3"});
    EXPECT_EQ(world.alloc<int>(3).size(), 3);
  });
}

TEST(HeapAlone, AnArrayKeepsItsJobAliveAndSurvivesClose) {
  Symmetric<int> array = init({.pes = 1}).alloc<int>(1000);
  array[999] = 7;
  const Team world = init({.pes = 1});
  const auto closed = world.alloc<int>(1);
  closed[0] = 8;
  world.close();
  EXPECT_EQ(array[999] + closed[0], 15);
}

}  // namespace
}  // namespace symfuse::test
