// Inputs that are passed again unchanged, which the kernel copies from their owners where the system allows it.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <numeric>
#include <thread>

#include "support/jobs.h"

namespace symfuse::test {
namespace {

using testing::Each;
using testing::ElementsAre;

InitOptions in_shared_memory(InitOptions options = {}) {
  options.transport = "shm";
  return options;
}

void run_sharing(int pes, const std::function<void(Team&)>& body) { run_job(pes, body, in_shared_memory()); }

/// From now on this thread's `process_vm_readv` meets `action`. Of several, the gravest counts.
void filter_reads(std::uint32_t action) {
  std::array<sock_filter, 4> steps = {{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                                       BPF_STMT(BPF_RET | BPF_K, action),
                                       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{steps.size(), steps.data()};
  ASSERT_EQ(::prctl(PR_SET_DUMPABLE, action == SECCOMP_RET_KILL_PROCESS ? 0 : 1), 0);  // Leaves no core file.
  ASSERT_EQ(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

/// Each PE's input is its own version's numbers from 0 up, so that every collective's result has a formula.
class Calls {
 public:
  static constexpr int kKinds = 5;

  explicit Calls(const Team& world) : world_(world), in_(count()), out_(std::size_t{1} * count() * world.size()) {}

  void write_input(int version) {
    version_ = version;
    std::iota(in_.begin(), in_.end(), first_of(world_.pe()));
  }

  void check(int kind) {
    const int pes = world_.size();
    const int own = world_.pe() * kPart;
    const bool is_root = world_.pe() == 0;
    const auto sum = [&](int i) { return pes * i + pes * (first_of(0) + first_of(pes - 1)) / 2; };
    const auto out = [&](int size) { return std::span(out_).first(size); };
    std::ranges::fill(out_, -1);
    if (kind == 0) {
      world_.all_gather(out_, in_);
      expect(count() * pes, [&](int i) { return first_of(i / count()) + i % count(); });
    } else if (kind == 1) {
      world_.all_to_all(out(count()), in_);
      expect(count(), [&](int i) { return first_of(i / kPart) + own + i % kPart; });
    } else if (kind == 2) {
      world_.broadcast(is_root ? std::span(in_) : out(count()), 0);
      expect(is_root ? 0 : count(), [&](int i) { return first_of(0) + i; });
    } else if (kind == 3) {
      world_.reduce_scatter(out(kPart), in_);
      expect(kPart, [&](int i) { return sum(own + i); });
    } else {
      world_.reduce(out(count()), in_, 0);
      expect(is_root ? count() : 0, sum);
    }
  }

 private:
  static constexpr int kPart = 50001;

  int count() const { return kPart * world_.size(); }
  int first_of(int pe) const { return 1000 * version_ + 10 * pe; }

  void expect(int size, const std::function<int(int)>& want) const {
    for (int i = 0; i < std::ssize(out_); ++i) ASSERT_EQ(out_[i], i < size ? want(i) : -1) << "at " << i;
  }

  const Team& world_;
  std::vector<int> in_;
  std::vector<int> out_;
  int version_ = 0;
};

TEST(UnchangedInputs, ProcessesAskTheKernelForThem) {
  for (int kind = 0; kind < Calls::kKinds; ++kind) {
    const int reader = kind == 2 ? 1 : 0;
    const auto body = [&](const InitOptions& options) {
      const Team world = init(in_shared_memory(options));
      Calls calls(world);
      calls.write_input(1);
      calls.check(kind);
      if (world.pe() != reader) return expect_lost([&] { calls.check(kind); }, reader);
      filter_reads(SECCOMP_RET_KILL_PROCESS);
      calls.check(kind);
    };
    const std::vector<int> statuses = run_processes(2, body);
    EXPECT_EQ(statuses[reader], 128 + SIGSYS) << "kind " << kind;
    EXPECT_EQ(statuses[1 - reader], 0) << "kind " << kind;
  }
}

TEST(UnchangedInputs, ProcessesStageThoseThatAreRewritten) {
  run_sharing(2, [](Team& world) {
    filter_reads(SECCOMP_RET_KILL_PROCESS);
    Calls calls(world);
    for (int call = 0; call < 3 * Calls::kKinds; ++call) {
      calls.write_input(call);
      calls.check(call % Calls::kKinds);
    }
  });
}

TEST(UnchangedInputs, ProcessesStageThemIfOneHasTurnedDirectReadsOff) {
  const auto body = [](const InitOptions& options) {
    if (options.pe == 1) set_variable("SYMFUSE_DIRECT_READS", "0");
    const Team world = init(in_shared_memory(options));
    filter_reads(SECCOMP_RET_KILL_PROCESS);
    Calls calls(world);
    calls.write_input(1);
    for (int call = 0; call < 2 * Calls::kKinds; ++call) calls.check(call % Calls::kKinds);
    world.close();
  };
  EXPECT_THAT(run_processes(2, body), ElementsAre(0, 0));
}

TEST(UnchangedInputs, ProcessesGetTheSameResultsWhenOneIsDeniedAndThenStopAsking) {
  for (const int pes : {2, 3}) {
    for (int first_denied = 0; first_denied < (pes == 2 ? Calls::kKinds : 3); ++first_denied) {
      run_sharing(pes, [&](Team& world) {
        Calls calls(world);
        calls.write_input(1);
        for (int kind = 0; kind < Calls::kKinds; ++kind) calls.check(kind);
        if (world.pe() == (first_denied == 2 ? 1 : 0)) filter_reads(SECCOMP_RET_ERRNO | (pes == 2 ? EPERM : ENOSYS));
        calls.check(first_denied);
        filter_reads(SECCOMP_RET_KILL_PROCESS);
        for (int kind = 0; kind < Calls::kKinds; ++kind) calls.check(kind);
      });
    }
  }
}

TEST(UnchangedInputs, ProcessesSeeAChangeToAnyWord) {
  run_sharing(2, [](Team& world) {
    std::vector<int> data(100000, 7);
    for (int call = 0; call < 4; ++call) {
      if (world.pe() == 0) data[12345] = call;
      world.broadcast(data, 0);
      EXPECT_EQ(data[12345], call);
    }
  });
}

/// A sum that has begun to replace its term could not start again.
TEST(UnchangedInputs, ProcessesReduceInPlaceWhenDenied) {
  run_sharing(2, [](Team& world) {
    filter_reads(SECCOMP_RET_ERRNO | EPERM);
    std::vector<int> values(100000);
    for (int call = 0; call < 3; ++call) {
      std::ranges::fill(values, 1 + world.pe());
      world.reduce(values, values, 0);
      EXPECT_THAT(values, Each(world.pe() == 0 ? 3 : 2));
    }
  });
}

/// The reader is held up inside the call, by the threads that it lends, until the owner has timed out.
TEST(UnchangedInputs, ProcessesDoNotTrustOneWhoseOwnerGaveUp) {
  for (const bool is_symmetric : {false, true}) {
    const auto body = [&](InitOptions options) {
      options.threads = 2;
      const Team world = init(in_shared_memory(options));
      const auto overwritten = world.alloc<int>(1);
      const auto symmetric = world.alloc<int>(1 << 19);
      std::vector<int> ordinary(symmetric.size());
      const std::span data(is_symmetric ? symmetric.data() : ordinary.data(), ordinary.size());
      const auto broadcast = [&] { world.broadcast(data, 0); };
      const std::atomic_ref flag(*world.peer_pointer(overwritten, 0));
      broadcast();
      if (world.pe() == 0) world.set_timeout(1s);
      use_threads(world, [&](int /*threads*/, const std::function<void()>& work) {
        while (world.pe() == 1 && flag == 0) std::this_thread::sleep_for(1ms);
        work();
      });
      expect_error(broadcast, ErrorCode::kTimeout, 1, {"broadcast"});
      if (world.pe() == 1) return;
      std::ranges::fill(data, -1);
      flag = 1;
      std::this_thread::sleep_for(200ms);  // Its memory stays readable.
    };
    EXPECT_THAT(run_processes(2, body), ElementsAre(0, 0));
  }
}

}  // namespace
}  // namespace symfuse::test
