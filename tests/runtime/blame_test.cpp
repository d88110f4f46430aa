// Whoever notices a fault, and through however many others, the error names the PE that is dead or silent.

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "ops/moe_model.h"
#include "support/jobs.h"

namespace symfuse::test {
namespace {

using Clock = std::chrono::steady_clock;
using testing::Each;
using testing::ElementsAre;

/// The team of `first` and the PE after it.
std::optional<Team> pair_from(const Team& world, int first) {
  return world.split(world.pe() == first || world.pe() == first + 1 ? 0 : -1);
}

/// The last of four PEs runs `last`. Each of the others waits for the next, on a team of two, and only PE 0 has a
/// deadline.
std::vector<int> run_chain(const char* transport, const std::function<void(const Team&)>& last,
                           const std::function<void(const Team&, const Symmetric<int>&)>& wait) {
  return run_processes(4, [&](InitOptions options) {
    options.transport = transport;
    const Team world = init(options);
    std::optional<Team> own;
    std::optional<Symmetric<int>> flag;
    std::vector<Team> all;
    for (int first = 0; first < 3; ++first) {
      const std::optional<Team> pair = pair_from(world, first);
      if (!pair) continue;
      all.push_back(*pair);
      auto array = pair->alloc<int>(1);
      if (first == world.pe()) own = pair, flag = std::move(array);
    }
    world.barrier();
    if (world.pe() == 3) return last(world);
    if (world.pe() == 0) own->set_timeout(500ms);
    expect_error([&] { world.pe() == 0 ? own->barrier() : wait(*own, *flag); }, ErrorCode::kTimeout, 3,
                 {"barrier: timed out after 0.5 s waiting for PE 3, which held up PEs 1 and 2"});
  });
}

void in_barrier(const Team& team, const Symmetric<int>& /*flag*/) { team.barrier(); }
void for_flag(const Team& team, const Symmetric<int>& flag) { team.wait_until(flag, Compare::kEqual, 1); }
void stop(const Team& /*world*/) { std::raise(SIGSTOP); }

using Blame = testing::TestWithParam<const char*>;
INSTANTIATE_TEST_SUITE_P(Faults, Blame, testing::Values("shm", network_transport()),
                         [](const auto& test) { return name_in_tests(test.param); });

TEST_P(Blame, AChainOfTeamsLeadsToTheStoppedPe) {
  for (const auto& wait : {in_barrier, for_flag})
    EXPECT_THAT(run_chain(GetParam(), stop, wait), ElementsAre(0, 0, 0, kKilled));
}

TEST_P(Blame, AChainLeadsToAPeThatIsBusyElsewhere) {
  EXPECT_THAT(run_chain(
                  GetParam(), [](const Team&) { std::this_thread::sleep_for(2s); }, in_barrier),
              Each(0));
}

TEST_P(Blame, APeThatStopsWhileItWaitsIsTheSilentOne) {
  const auto stop_in_a_wait = [](const Team& world) {
    std::thread([] { std::this_thread::sleep_for(100ms), std::raise(SIGSTOP); }).detach();
    world.barrier();
  };
  EXPECT_THAT(run_chain(GetParam(), stop_in_a_wait, in_barrier), ElementsAre(0, 0, 0, kKilled));
}

TEST_P(Blame, PesThatWaitForEachOtherAreToldSo) {
  const auto body = [&](InitOptions options) {
    options.transport = GetParam();
    const Team world = init(options);
    const Team other = *world.split(0);
    world.set_timeout(500ms);
    expect_error([&] { (world.pe() == 0 ? world : other).barrier(); }, ErrorCode::kTimeout, 1,
                 {"waiting for PE 1, which waited too"});
  };
  EXPECT_THAT(run_processes(2, body), Each(0));
}

/// Calls every kind of operator, on the world and on pairs that overlap, in an order that `seed` decides.
[[noreturn]] void work_for_ever(const Team& world, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const Model model({8, 64, 64, DType::kFloat32}, false);
  const Tokens tokens = model.tokens(9, 2);
  Values square(DType::kFloat32, {64, 64});
  Values product(DType::kFloat32, {64 * 5, 64});
  std::vector<float> in(60 * 2000);
  std::vector<float> out(in.size());
  const auto first_rows = [&](int64_t rows) { return TensorView(product.at(0), DType::kFloat32, {rows, 64}); };
  const auto part = [](std::vector<float>& all, const Team& team) {
    return TensorView(all.data(), {std::ssize(all) / team.size()});
  };

  const std::vector<std::function<void(const Team&)>> operators = {
      [&](const Team& team) { team.barrier(); },
      [&](const Team& team) { team.split(team.pe() % 2); },
      [&](const Team& team) { team.all_reduce(out, in); },
      [&](const Team& team) { team.all_gather(out, part(in, team)); },
      [&](const Team& team) { team.reduce_scatter(part(out, team), in); },
      [&](const Team& team) { team.all_to_all(out, in); },
      [&](const Team& team) { team.broadcast(out, 1); },
      [&](const Team& team) { team.reduce(out, in, 0); },
      [&](const Team& team) { matmul_all_reduce(team, first_rows(64), square.view(), square.view()); },
      [&](const Team& team) {
        all_gather_matmul(team, first_rows(int64_t{64} * team.size()), square.view(), square.view());
      },
      [&](const Team& team) {
        matmul_reduce_scatter(team, first_rows(scattered_rows(team, 64).count), square.view(), square.view());
      },
      [&](const Team& team) { Linear(team, {square.view()}).forward(first_rows(64), square.view()); },
      [&](const Team& team) {
        MoeLayer layer = model.layer(team);
        for (int call = 0; call < 3; ++call) forward(layer, tokens);
      },
      [&](const Team& team) {
        MoeLayer layer = model.layer(team, Placement::sliced());
        for (int call = 0; call < 3; ++call) forward(layer, tokens);
      },
      [&](const Team& team) {
        Dispatcher dispatcher(team, {8, 64, DType::kFloat32});
        dispatcher.combine(first_rows(9), dispatcher.dispatch(tokens.x.view(), tokens.id_view()).tokens,
                           tokens.weights.view());
      },
      [&](const Team& team) {
        const auto words = team.alloc<int>(1 << 16);
        const int next = (team.pe() + 1) % team.size();
        std::vector<int> copy(words.size());
        team.get(copy, words, next);
        team.atomic_add(words.at(0), 1, next);
        team.barrier();
      },
  };
  std::vector<std::optional<Team>> teams = {world};
  for (int first = 0; first + 1 < world.size(); ++first) teams.push_back(pair_from(world, first));
  for (;;) {
    const std::optional<Team>& team = teams[random() % teams.size()];
    const auto& call = operators[random() % operators.size()];
    if (team) call(*team);
  }
}

/// Kills or stops one of 2 to 5 PEs, at any moment from before `init` on.
void run_trial(const char* transport, std::uint64_t seed) {
  constexpr Seconds kTimeout = 1.5s * (kSlowdown > 1 ? 3 : 1);
  std::mt19937_64 random(seed);
  const int pes = 2 + static_cast<int>(random() % 4);
  const int victim = static_cast<int>(random() % pes);
  const int signal = random() % 2 == 0 ? SIGKILL : SIGSTOP;
  // Start-up takes some milliseconds, and over a network some tens.
  const std::chrono::microseconds delay(random() % (1000 << random() % 10));
  SCOPED_TRACE(testing::Message() << "seed " << seed << ": signal " << signal << " to PE " << victim << " of " << pes
                                  << " after " << delay.count() << " us");

  void* const page = ::mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  auto& struck = *new (page) std::atomic<Clock::time_point>();
  const auto body = [&](InitOptions options) {
    options.transport = transport;
    options.timeout = kTimeout;
    options.threads = 1;
    if (options.pe == victim) {
      std::thread([&] {
        std::this_thread::sleep_for(delay);
        struck = Clock::now();
        ::kill(::getpid(), signal);
      }).detach();
    }
    try {
      work_for_ever(init(options), seed);
    } catch (const Error& error) {
      EXPECT_EQ(error.pe(), victim) << "PE " << *options.pe << ": " << error.what();
      // Nobody can tell a PE that died before it reached the rendezvous from one that is late.
      const bool is_unheard_of = std::string_view(error.what()).starts_with("init: timed out");
      const bool is_silent = signal == SIGSTOP || is_unheard_of;
      EXPECT_EQ(error.code(), is_silent ? ErrorCode::kTimeout : ErrorCode::kPeerLost) << error.what();
      EXPECT_LT(Clock::now() - struck.load(), (is_silent ? 1.5 * kTimeout : 0s) + 2s) << error.what();
    }
  };
  std::vector<int> expected(pes);
  expected[victim] = kKilled;
  EXPECT_EQ(run_processes(pes, body), expected);
  ::munmap(page, 1);
}

using RandomFaults = testing::TestWithParam<std::tuple<const char*, int>>;
constexpr int kParts = 4;
INSTANTIATE_TEST_SUITE_P(, RandomFaults,
                         testing::Combine(testing::Values("shm", network_transport()), testing::Range(0, kParts)),
                         [](const auto& test) {
                           return std::to_string(std::get<1>(test.param)) + "_" +
                                  name_in_tests(std::get<0>(test.param));
                         });

/// SYMFUSE_FAULT_TRIALS is the number for all parts and both transports.
TEST_P(RandomFaults, EverySurvivorNamesTheVictimInTime) {
  const auto [transport, part] = GetParam();
  const char* const asked = std::getenv("SYMFUSE_FAULT_TRIALS");
  const int trials = asked != nullptr ? std::stoi(asked) : kSlowdown > 1 ? 8 : 32;
  const int first = 2 * part + (std::string_view(transport) == "shm" ? 0 : 1);
  for (int seed = first; seed < trials && !HasFailure(); seed += 2 * kParts) run_trial(transport, seed);
}

}  // namespace
}  // namespace symfuse::test
