// How much memory the library takes, and what happens past 32 bits. These tests replace `operator new` and
// `mmap`, and use gigabytes, so they have a program of their own and do not run under the sanitizers.

#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <fstream>

#include "ops/coded_model.h"
#include "support/jobs.h"

namespace {
std::atomic<std::int64_t> allocations = 0;
}

void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes + 1)) return memory;
  throw std::bad_alloc();
}
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  ++allocations;
  if (void* memory = nullptr; ::posix_memalign(&memory, static_cast<std::size_t>(alignment), bytes + 1) == 0)
    return memory;
  throw std::bad_alloc();
}
/// Where the library takes its buffers from.
extern "C" SYMFUSE_API void* mmap(void* address, std::size_t bytes, int protection, int flags, int file,
                                  off_t offset) noexcept {
  ++allocations;
  return reinterpret_cast<void*>(::syscall(SYS_mmap, address, bytes, protection, flags, file, offset));
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace symfuse::test {
namespace {

constexpr int64_t kMiB = 1 << 20;

int64_t proportional_set_size() {
  std::ifstream file("/proc/self/smaps_rollup");
  std::string word;
  while (file >> word && word != "Pss:") continue;
  int64_t kibibytes = 0;
  EXPECT_TRUE(file >> kibibytes);
  return kibibytes * 1024;
}

TEST(Memory, APeTakesItsWeightsItsTensorsAndAtMost256MiB) {
  run_job(2, [](Team& world) {
    constexpr int64_t kHidden = 7168;
    constexpr int64_t kIntermediate = 2048;
    const std::int8_t weight = 3;
    const float scale = 1e-3;
    const auto stack = [&](int64_t outputs, int64_t inputs) {
      return Weight{{&weight, {2, outputs, inputs}, {0, 0, 0}}, {&scale, {2, outputs}, {0, 0}}};
    };
    MoeConfig config{4, kHidden, kIntermediate, DType::kFloat16};
    config.arithmetic = Arithmetic::kNarrow;
    std::vector<MoeLayer> layers;
    layers.reserve(3);
    for (int i = 0; i < 3; ++i) {
      layers.emplace_back(world, config, MoeWeights{stack(2 * kIntermediate, kHidden), stack(kHidden, kIntermediate)});
    }
    // The reference batch, ten times that, and one that takes several rounds and goes to one expert.
    for (const int64_t count : {64, 640, 2500}) {
      std::mt19937_64 random(1);
      Tokens tokens{Values::random(DType::kFloat16, {count, kHidden}, random), std::vector<int64_t>(count * 8),
                    Values(DType::kFloat32, {count, 8})};
      for (int64_t& id : tokens.ids) id = count == 2500 ? 0 : static_cast<int64_t>(random() % 4);
      const Values out = forward(layers[count % 3], tokens);
      // The library frees nothing during a call but a workspace that it replaces, so this is its peak.
      const int64_t extra = proportional_set_size() - 3 * layers[0].weight_bytes() - 2 * std::ssize(out.bytes());
      EXPECT_LE(extra, 256 * kMiB);
      std::cout << "PE " << world.pe() << ", " << count << " tokens: " << extra / kMiB
                << " MiB beyond weights and tensors\n";
    }
    EXPECT_LT(layers[0].weight_bytes(), 6 * kHidden * kIntermediate * 101 / 100);
  });
}

TEST(Memory, TheCountOfAllocationsSeesABufferGrow) {
  const Team world = init({.threads = 1});
  const auto count_for = [&](int64_t elements) {
    std::vector<int> array(elements + 1);
    const int64_t before = allocations;
    // An input that overlaps its output is copied.
    world.all_reduce({&array[1], {elements}}, {array.data(), {elements}});
    return allocations - before;
  };
  count_for(1000);
  EXPECT_EQ(count_for(1000), 0);
  EXPECT_EQ(count_for(100'000), 1);
}

TEST(Memory, SteadyCallsAllocateNothing) {
  const Model model({16, 64, 32, DType::kBFloat16}, true);
  const auto body = [&](Team& world) {
    MoeLayer layer = model.layer(world);
    const auto inbox = world.alloc<char>(kMiB);
    const std::vector<char> large(kMiB);
    std::vector<int> sums(50000);
    Values product(DType::kFloat32, {100, 100});
    for (int call = 0; call < 20; ++call) {
      Tokens tokens = model.tokens(100, 4, call);
      const int64_t before = allocations;
      layer.forward(tokens.x.view(), tokens.x.view(), tokens.id_view(), tokens.weights.view());
      world.all_reduce(sums, sums);
      matmul_all_reduce(world, product.view(), tokens.x.view(), tokens.x.view().transposed());
      world.put_async(inbox, large, 1 - world.pe());
      world.barrier();
      EXPECT_EQ(allocations == before, call > 0);
    }
  };
  run_job(2, body, {.threads = 2, .workspace_bytes = 40000});
}

TEST(Memory, AttentionTakesOnlyItsCacheAsTheContextGrows) {
  const auto body = [](Team& world) {
    constexpr int64_t kStep = 8192;
    KvCache cache(world, {.capacity = kMaxPositions, .kv_heads = 1, .key_size = 128});
    std::mt19937_64 random(1);
    const Values kv = Values::random(DType::kFloat16, {kStep, 1, 128}, random);
    const Values q = Values::random(DType::kFloat32, {16, 8, 128}, random);
    Values out = q;
    std::vector<int64_t> beyond;
    for (int64_t count = 0; count < 16 * kStep; count += kStep) {
      cache.write(RowRange{count, kStep}, RowRange{count, kStep}, kv.view(), kv.view());
      const auto attend = [&] { cache.attend(out.view(), q.view(), {{16, RowRange{0, count + kStep}}}); };
      attend();
      const int64_t before = allocations;
      attend();
      EXPECT_EQ(allocations, before);
      beyond.push_back(proportional_set_size() - cache.held_bytes());
    }
    EXPECT_EQ(cache.held_bytes(), 8 * kStep * 520);
    EXPECT_LE(beyond[0], 40 * kMiB);
    // Room for the cache's index, its unused slots, and a thread's scratch memory that was first touched late.
    EXPECT_LE(beyond.back(), beyond[0] + 10 * kMiB);
  };
  run_job(2, body, {.threads = 2});
}

TEST(Memory, SteadyCallsOnFormatsAllocateNothing) {
  MoeConfig config{6, 64, 32, DType::kBFloat16};
  config.weighting = Weighting::kInput;
  config.quantize_activations = true;
  const CodedModel model(config, {}, {"int4", 4, 32, DType::kFloat16, 0, true, true}, {"q8_0"}, true, true,
                         std::mt19937_64(1));
  const auto body = [&](Team& world) {
    MoeLayer layer = model.loaded_layer(world);
    const GroupedMatmul grouped(world, model.up.weight());
    Values product(DType::kFloat32, {100, 64});
    for (int64_t call = 0; call < 5; ++call) {
      Tokens tokens = model.tokens(100, 4);
      const std::vector<int64_t> offsets = {0, call, 2 * call, 3 * call, 4 * call, 5 * call, 100};
      const int64_t before = allocations;
      layer.forward(tokens.x.view(), tokens.x.view(), tokens.id_view(), tokens.weights.view());
      grouped.forward(product.view(), tokens.x.view(), offsets);
      EXPECT_EQ(allocations == before, call > 0);
    }
  };
  run_job(2, body, {.threads = 2, .workspace_bytes = 40000});
}

/// The workspace is so short that the rounds follow the routing, which changes.
TEST(Memory, SteadySlicedCallsAllocateNothing) {
  const Model model({8, 200, 130, DType::kBFloat16}, true);
  const Values weight(DType::kBFloat16, {300, 200});
  for (const int size : {1, 2, 4}) {
    const auto body = [&](Team& world) {
      MoeLayer layer = model.layer(world, Placement::sliced(size));
      const Linear linear(world, {weight.view()});
      Values out(DType::kFloat32, {100, 300});
      for (int call = 0; call < 12; ++call) {
        Tokens tokens = model.tokens(100, 4, call);
        for (int64_t& id : tokens.ids) id = call % 3 == 0 ? id : id / (call % 3 * int64_t{4});
        const int64_t before = allocations;
        for (const bool same : {true, false}) {
          layer.forward(tokens.x.view(), tokens.x.view(), tokens.id_view(), tokens.weights.view(),
                        {.same_tokens = same});
          linear.forward(out.view(), tokens.x.view(), {same});
        }
        EXPECT_EQ(allocations == before, call > 0);
      }
    };
    run_job(4, body, {.threads = 2, .workspace_bytes = 60000});
  }
}

TEST(Memory, DroppedArraysGoBackToTheSystem) {
  run_job(2, [](Team& world) {
    const int64_t before = proportional_set_size();
    for (int64_t size = 1; size <= 8; ++size) world.alloc<char>(size * 16 * kMiB);
    EXPECT_GT(proportional_set_size() - before, 100 * kMiB);
    world.alloc<char>(1);
    EXPECT_LT(proportional_set_size() - before, 8 * kMiB);
  });
}

TEST(Memory, TransfersPassOffset2To31) {
  constexpr int64_t kBeyond = int64_t{1} << 31;
  run_job(2, [](Team& world) {
    const auto array = world.alloc<char>(kBeyond + 8);
    world.put(array.at(kBeyond), std::array{'a'}, 1 - world.pe());
    world.put_strided(array.slice(1, kBeyond + 1), std::array{'b', 'c'}, {2, 1, kBeyond, 1}, 1 - world.pe());
    world.barrier();
    EXPECT_EQ((std::string{array[kBeyond], array[1], array[kBeyond + 1]}), "abc");
    if (world.pe() == 1) return;
    const auto copy = std::make_unique_for_overwrite<char[]>(array.size());
    world.get_async({copy.get(), static_cast<std::size_t>(array.size())}, array, 1);
    world.quiet();
    EXPECT_EQ((std::string{copy[kBeyond], copy[1], copy[kBeyond + 1]}), "abc");
  });
}

TEST(Memory, TheLayerReachesElementsPast2To31) {
  constexpr int64_t kStride = (int64_t{1} << 31) + 5;
  void* sparse =
      ::mmap(nullptr, 5 * kStride, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(sparse, MAP_FAILED);
  const Model model({1, 16, 8, DType::kFloat16}, true);
  Tokens tokens = model.tokens(3, 1);
  tokens.ids = {0, 0, 0};
  const auto row = [&](int64_t token) { return static_cast<std::byte*>(sparse) + 2 * token * kStride; };
  for (int64_t token = 0; token < 3; ++token) std::copy_n(tokens.x.at(16 * token), 32, row(token));
  const TensorView view(sparse, DType::kFloat16, {3, 16}, {kStride, 1});
  model.layer(init({.pes = 1})).forward(view, view, tokens.id_view(), tokens.weights.view());
  EXPECT_EQ(std::vector(row(2), row(2) + 32), model.reference(tokens).take({2}).bytes());
  ::munmap(sparse, 5 * kStride);
}

TEST(Memory, WhereItIsShortALongBatchTakesMoreRoundsAndNoMoreMemory) {
  constexpr int kNoRights = 77;
  const Model model({8, 1024, 8, DType::kFloat32}, false);
  const std::vector<int> statuses = run_processes(1, [&](const InitOptions& /*options*/) {
    const auto rounds = [&] {
      Tokens tokens = model.tokens(1000, 8);  // Their results take 31 MiB.
      for (std::size_t i = 0; i < tokens.ids.size(); ++i) tokens.ids[i] = static_cast<int64_t>(i % 8);
      MoeLayer layer = model.layer(init({.pes = 1, .threads = 1, .workspace_bytes = 8 * kMiB}));
      return layer.forward(tokens.x.view(), tokens.x.view(), tokens.id_view(), tokens.weights.view()).rounds;
    };
    EXPECT_EQ(rounds(), 1);
    const std::string path = testing::TempDir() + "meminfo of " + std::to_string(::getpid());
    std::ofstream(path) << "MemAvailable: 24576 kB\n";
    const bool mounted = ::unshare(CLONE_NEWNS) == 0 &&
                         ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
                         ::mount(path.c_str(), "/proc/meminfo", nullptr, MS_BIND, nullptr) == 0;
    if (mounted) {
      EXPECT_EQ(rounds(), 4);
    }
    std::remove(path.c_str());
    if (!mounted) std::_Exit(kNoRights);
  });
  if (statuses[0] == kNoRights) GTEST_SKIP() << "needs the right to make a mount namespace";
  EXPECT_EQ(statuses[0], 0);
}

TEST(Memory, ASmallDevShmDoesNotMatter) {
  constexpr int kNoRights = 77;
  const std::vector<int> statuses = run_processes(1, [](const InitOptions& /*options*/) {
    if (::unshare(CLONE_NEWNS) != 0 || ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
        ::mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=64m") != 0) {
      std::_Exit(kNoRights);
    }
    run_job(2, [](Team& world) {
      const auto array = world.alloc<char>(1024 * kMiB);
      std::fill(array.begin(), array.end(), static_cast<char>(world.pe()));
      world.barrier();
      std::array<char, 1> last{9};
      world.get(last, array.at(array.size() - 1), 1 - world.pe());
      EXPECT_EQ(last[0], 1 - world.pe());
    });
  });
  if (statuses[0] == kNoRights) GTEST_SKIP() << "needs the right to make a mount namespace";
  EXPECT_EQ(statuses[0], 0);
}

}  // namespace
}  // namespace symfuse::test
