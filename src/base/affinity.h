#pragma once

#include <sched.h>
#include <sys/types.h>

#include <cstdint>
#include <map>

namespace symfuse::detail {

/// A set of logical CPUs, as plain bytes that PEs can exchange.
class CpuSet {
 public:
  static constexpr int kMaxCpus = 4096;

  /// Where `thread` may run; 0 is the calling thread.
  static CpuSet of_thread(pid_t thread = 0);
  static CpuSet all();

  void add(int cpu) { CPU_SET_S(cpu, sizeof sets_, sets_); }
  void add(const CpuSet& other) { CPU_OR_S(sizeof sets_, sets_, sets_, other.sets_); }
  bool contains(int cpu) const { return CPU_ISSET_S(cpu, sizeof sets_, sets_); }
  bool operator==(const CpuSet& other) const { return CPU_EQUAL_S(sizeof sets_, sets_, other.sets_); }
  bool intersects(const CpuSet& other) const;
  int lowest() const;  ///< `kMaxCpus` if it is empty.

  /// Confines `thread` to these CPUs. A refusal costs only speed, so it is not an error.
  void bind(pid_t thread = 0) const;

 private:
  cpu_set_t sets_[kMaxCpus / CPU_SETSIZE]{};
};

/// Keeps some of the program's threads on a PE's CPUs until `release`. The thread that makes it is the first.
class Binding {
 public:
  /// Threads that are started meanwhile inherit `cpus`, and get `afterwards` at the end.
  Binding(const CpuSet& cpus, const CpuSet& afterwards);
  Binding(const Binding&) = delete;
  Binding& operator=(const Binding&) = delete;
  ~Binding() { release(); }

  /// Whether a `Binding` of this process holds threads on exactly `cpus`.
  static bool exists_for(const CpuSet& cpus);

  /// Binds the calling thread too. After `release` it does nothing.
  void add_thread();

  /// The same, but without a system call for a thread that has made this call already.
  void add_thread_once();

  /// Gives each thread the CPUs that it had before, unless someone has bound it elsewhere since.
  void release();

 private:
  static bool is_held(const CpuSet& cpus);

  const std::uint64_t id_;
  const CpuSet afterwards_;
  CpuSet cpus_;
  std::map<pid_t, CpuSet> before_;
};

}  // namespace symfuse::detail
