#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <thread>

#include "base/function_ref.h"
#include "symfuse/init.h"
#include "symfuse/team.h"

namespace symfuse::detail {

class Job;

/// What libsymfuse-shmem needs of a job beyond the public interface, and so the only internals that this library
/// exports. PEs have their numbers in the job, callers have checked all arguments, and any thread may call.
class SYMFUSE_API Port {
 public:
  struct Atomic {
    AtomicOp op;
    int width;
    std::uint64_t value;
    std::uint64_t expected;
  };

  explicit Port(const Team& world);

  /// Where an array from the world's `alloc` lies. Not to be called during a collective on the world.
  Region region_of(const SymmetricSpan<std::byte>& array) const;

  std::uint64_t atomic(const Region& word, const Atomic& request, int pe) const;
  /// An atomic whose result nobody wants. It is complete by the end of `quiet`.
  void post_atomic(const Region& word, const Atomic& request, int pe) const;

  /// Unlike the team's, it does not wait for queued copies.
  void put_signal(const Region& dest, std::span<const std::byte> source, const Region& flag, std::uint64_t value,
                  SignalOp op, int pe) const;

  /// Returns true once `ready` does, and false if it has slept for `timeout`; with zero it only spins. Throws if the
  /// job fails or a PE is lost.
  bool wait(FunctionRef<bool()> ready, Seconds timeout) const;

  /// Returns once `ready` does, which is up to `pe`. The world's timeout fails the job, in the name of `call`.
  void await(std::string_view call, FunctionRef<bool()> ready, int pe) const;

  /// Makes the sleeping waits of a mapped PE look at their conditions.
  void wake(int pe) const;

  /// Throws if the job has failed or a PE is lost.
  void check_job() const;

  /// A team of `pes`, in that order, made by those PEs alone through their `all_gather`.
  Team form_team(std::span<const int> pes, const decltype(InitOptions::all_gather)& all_gather) const;

  /// A thread that takes none of the program's signals.
  static std::thread start_thread(const char* name, std::function<void()> body);

 private:
  Team world_;
  Job& job_;
};

}  // namespace symfuse::detail
