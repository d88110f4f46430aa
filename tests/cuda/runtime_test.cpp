#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <numeric>

#include <cuda_runtime_api.h>

#include "cuda/gpu.h"

namespace symfuse::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using Ints = std::vector<int>;

constexpr ErrorCode kBad = ErrorCode::kInvalidArgument;

Ints count_from(int first, int count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

Ints fetch(const Card& card, const ConstTensorView& view) {
  Ints values(view.size(0));
  copy_tensor(values, view, {card.stream()});
  return values;
}

/// Every way to move data around a ring, each of which must follow the stream and be complete when it says so.
void pass_around(Team& world) {
  constexpr int64_t kCount = 1000;
  Card card(world);
  const int next = (world.pe() + 1) % world.size();
  const int previous = (world.pe() + world.size() - 1) % world.size();
  const auto array = world.alloc<int>(4 * kCount, {card.device()});
  const auto flag = world.alloc<std::uint64_t>(1);
  const auto part = [&](int index) { return array.slice(index * kCount, kCount); };
  EXPECT_EQ(array.device(), card.device());
  EXPECT_THAT(fetch(card, array), Each(0));
  world.barrier();

  const Ints mine = count_from(world.pe() * kCount, kCount);
  const Ints theirs = count_from(previous * kCount, kCount);
  const auto upload = [&] { return std::span(static_cast<int*>(card.upload(mine).data()), kCount); };
  world.put_signal(part(0), upload(), flag, 1, SignalOp::kSet, next, {card.stream()});
  world.wait_until(flag, Compare::kEqual, 1);
  EXPECT_EQ(fetch(card, part(0)), theirs);

  world.put_async(part(1), upload(), next, {card.stream()});
  Ints reused = mine;
  world.put(part(2), reused, next);
  reused.assign(kCount, -1);
  world.put_async(part(3), mine, next);
  world.barrier();
  for (const int index : {1, 2, 3}) EXPECT_EQ(fetch(card, part(index)), theirs) << index;

  world.get(reused, part(1), next);
  EXPECT_EQ(reused, mine);
  world.get_async(part(0), part(2), next);
  world.quiet();
  EXPECT_EQ(fetch(card, part(0)), mine);
  if (const int* direct = world.peer_pointer(part(3), next)) {
    card.copy(reused.data(), direct + 1, 4);
    card.wait();
    EXPECT_EQ(reused[0], mine[1]);
  }
  world.barrier();
}

TEST(GpuRuntime, TransfersFollowTheStreamOnOneTwoAndFourPes) {
  set_variable("EMULATOR_CHECK_FREES", "1");
  for (const int pes : {1, 2, 4}) run_job(pes, pass_around);
}

TEST(GpuRuntime, PesCanShareOneGpu) {
  if (std::getenv("CUDA_VISIBLE_DEVICES") == nullptr) set_variable("CUDA_VISIBLE_DEVICES", "0");
  run_job(3, pass_around);
}

TEST(GpuRuntime, PesCanBeThreads) { run_threads(3, pass_around); }

TEST(GpuRuntime, WorksWithoutPeerAccess) {
  set_variable("EMULATOR_NO_PEER_ACCESS", "1");
  set_variable("EMULATOR_CHECK_FREES", "1");
  run_job(3, [](Team& world) {
    pass_around(world);
    const auto array = world.alloc<int>(1, {Card(world).device()});
    EXPECT_TRUE(world.peer_pointer(array, world.pe()) == array.data());
    EXPECT_TRUE(!is_emulated() || world.peer_pointer(array, (world.pe() + 1) % 3) == nullptr);
  });
  run_threads(2, pass_around);
}

TEST(GpuEmulator, ProcessesMayNumberAndHideGpusAsTheyLike) {
  const auto run = [](const std::vector<const char*>& visible, const std::function<void(Team&)>& body) {
    const auto join = [&](const InitOptions& options) {
      set_variable("CUDA_VISIBLE_DEVICES", visible[*options.pe]);
      Team world = init(options);
      body(world);
      world.close();
    };
    EXPECT_THAT(run_processes(2, join), Each(0));
  };
  run({"2", "3"}, pass_around);
  set_variable("EMULATOR_NO_PEER_ACCESS", "1");
  run({"1,0", "1,0"}, pass_around);
  run({"2,3", "0,3,2"}, pass_around);
  run({"2", "3"}, [](Team& world) {
    expect_error([&] { world.alloc<int>(1, {Device::cuda()}); }, ErrorCode::kSystem, 0, {"CUDA_VISIBLE_DEVICES hides"});
  });
}

TEST(GpuEmulator, PutsWorkOffAndHidesItsMemoryFromTheHost) {
  Card card;
  Ints values{1};
  const TensorView copy = card.upload(values);
  values[0] = 2;
  EXPECT_THAT(fetch(card, copy), ElementsAre(2));
  EXPECT_DEATH(*static_cast<volatile int*>(copy.data()) = 3, "");
}

TEST(GpuRuntime, DroppedArraysComeBackZeroedAndOutliveTheTeam) {
  set_variable("EMULATOR_CHECK_FREES", "1");
  run_job(2, [](Team& world) {
    const Card card(world);
    const Team team = *world.split(0, -world.pe());
    const Ints ones(1000, 1);
    Symmetric<int> kept;
    for (const int64_t count : {1000, 1000, 3 << 20, 1000, 1000}) {
      kept = {};
      kept = team.alloc<int>(count, {card.device()});
      EXPECT_THAT(fetch(card, kept.slice(0, 1000)), Each(0));
      card.copy(kept.data(), ones.data(), 4000);  // It is still queued when the array is dropped.
    }
    team.close();
    EXPECT_EQ(fetch(card, kept), ones);
    expect_error([&] { world.put(kept, ones, 1 - world.pe()); }, kBad, {}, {"closed team"});
  });
}

TEST(GpuRuntime, BadPlacesAreErrorsOnAllAndLeaveTheTeamUsable) {
  run_job(2, [](Team& world) {
    Card card(world);
    Ints host(4, 1);
    const TensorView good = card.upload(host);
    const bool second = world.pe() == 1;
    const auto fails = [&](const TensorView& out, const TensorView& in, const std::string& phrase,
                           ErrorCode code = kBad) {
      expect_error([&] { world.all_reduce(second ? out : good, second ? in : good, {.stream = card.stream()}); }, code,
                   1, {phrase});
    };
    fails(host, good, "out is on cpu, expected cuda:");
    fails(good, host, ", expected cpu");
    fails(good, TensorView(host).on(card.device()), "but its memory is on cpu");
    fails(good, good.on(Device::cuda(99)), "there is no cuda:99");
    fails(host, host, "device=cuda", ErrorCode::kMismatch);
    expect_error([&] { world.alloc<char>(int64_t{1} << 50, {card.device()}); }, ErrorCode::kOutOfMemory, 0,
                 {"1073741824 MiB"});
    expect_error([&] { world.alloc<int>(1, {Device::cuda(card.device().index + 1)}); }, kBad, 0, {"a PE has one GPU"});
    card.capture([&] {
      expect_error([&] { world.all_reduce(good, good, {.stream = card.stream()}); }, kBad, 0, {"CUDA graph"});
    });

    const auto on_gpu = world.alloc<int>(4, {card.device()});
    const auto on_host = world.alloc<int>(4);
    expect_error([&] { world.atomic_add(on_gpu.at(0), 1, 0); }, kBad, {}, {"the array is on a GPU"});
    expect_error([&] { world.wait_until(on_gpu.at(0), Compare::kEqual, 0); }, kBad, {}, {"the array is on a GPU"});
    expect_error([&] { world.put_strided(on_gpu, host, {1}, 0); }, kBad, {}, {"the array is on a GPU"});
    expect_error([&] { world.put(on_host, on_gpu, 0); }, kBad, {}, {"the other side of the transfer is on a GPU"});
    Dispatcher dispatcher(world, {2, 4, DType::kFloat32});
    const ConstTensorView x = ConstTensorView(good.data(), DType::kFloat32, {1, 4}).on(card.device());
    expect_error([&] { dispatcher.dispatch(x, {host.data(), {1, 1}}); }, kBad, 0, {"x is on cuda:0, expected cpu"});

    world.all_reduce(good, good, {.stream = card.stream()});
    EXPECT_THAT(fetch(card, good), Each(2));
  });
}

TEST(GpuRuntime, CallsLeaveTheThreadsDeviceAlone) {
  const Card last(static_cast<int>(gpus().size()) - 1);
  const auto array = init({.pes = 1}).alloc<int>(1, {Device::cuda(0)});
  int current = -1;
  ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
  EXPECT_EQ(current, last.device().index);
}

TEST(GpuRuntime, NoCardIsOneSentenceAndTheCpuWorksOn) {
  set_variable("CUDA_VISIBLE_DEVICES", "");
  run_job(2, [](Team& world) {
    expect_error([&] { world.alloc<int>(1, {Device::cuda()}); }, ErrorCode::kSystem, 0, {"shows this process no GPU"});
    Ints one(1, 1);
    world.all_reduce(one, one);
    EXPECT_EQ(one[0], 2);
  });
}

TEST(GpuFaults, ALostPeEndsTheCallAndLeavesTheStreamAlive) {
  for (const int delay : {0, 3, 40}) {
    const auto body = [&](InitOptions options) {
      options.workspace_bytes = 1 << 16;
      const Team world = init(options);
      Card card(world);
      const Ints values(100000, 0);
      const TensorView data = card.upload(values);
      const auto reduce = [&] { world.all_reduce(data, data, {.stream = card.stream()}); };
      reduce();
      if (world.pe() == 1 && delay == 0) std::raise(SIGKILL);
      if (world.pe() == 1) kill_self_after(delay * 1ms);
      expect_lost(
          [&] {
            while (true) reduce();
          },
          1);
      EXPECT_EQ(fetch(card, data), values);
    };
    EXPECT_THAT(run_processes(2, body), ElementsAre(0, kKilled));
  }
}

}  // namespace
}  // namespace symfuse::test
