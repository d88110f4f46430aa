#include "base/affinity.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

namespace symfuse::detail {
namespace {

constinit std::atomic<std::uint64_t> bindings_made{0};

/// Guards `live_bindings`, and what each of them holds.
constinit std::mutex bindings_mutex;

/// It is never destroyed, since a job may end while the process exits.
std::set<const Binding*>& live_bindings() {
  static auto* const bindings = new std::set<const Binding*>;
  return *bindings;
}

pid_t this_thread_id() { return static_cast<pid_t>(::syscall(SYS_gettid)); }

/// A thread that has ended may have left its id to another process.
bool is_our_thread(pid_t thread) { return ::syscall(SYS_tgkill, ::getpid(), thread, 0) == 0; }

/// None without /proc.
std::vector<pid_t> all_threads() {
  std::vector<pid_t> threads;
  std::error_code error;
  for (std::filesystem::directory_iterator each("/proc/self/task", error); each != end(each); each.increment(error))
    threads.push_back(std::stoi(each->path().filename()));
  return threads;
}

}  // namespace

CpuSet CpuSet::of_thread(pid_t thread) {
  CpuSet cpus;
  ::sched_getaffinity(thread, sizeof cpus.sets_, cpus.sets_);  // A thread that has ended leaves the set empty.
  return cpus;
}

CpuSet CpuSet::all() {
  CpuSet cpus;
  for (int cpu = 0; cpu < kMaxCpus; ++cpu) cpus.add(cpu);
  return cpus;
}

bool CpuSet::intersects(const CpuSet& other) const {
  CpuSet both;
  CPU_AND_S(sizeof sets_, both.sets_, sets_, other.sets_);
  return both != CpuSet{};
}

int CpuSet::lowest() const {
  int cpu = 0;
  while (cpu < kMaxCpus && !contains(cpu)) ++cpu;
  return cpu;
}

void CpuSet::bind(pid_t thread) const { ::sched_setaffinity(thread, sizeof sets_, sets_); }

Binding::Binding(const CpuSet& cpus, const CpuSet& afterwards)
    : id_(++bindings_made), afterwards_(afterwards), before_{{this_thread_id(), CpuSet::of_thread()}} {
  cpus.bind();
  cpus_ = CpuSet::of_thread();  // The system may have granted fewer.
  const std::lock_guard lock(bindings_mutex);
  live_bindings().insert(this);
}

bool Binding::is_held(const CpuSet& cpus) {
  return std::ranges::any_of(live_bindings(), [&](const Binding* binding) { return binding->cpus_ == cpus; });
}

bool Binding::exists_for(const CpuSet& cpus) {
  const std::lock_guard lock(bindings_mutex);
  return is_held(cpus);
}

void Binding::add_thread() {
  const CpuSet own = CpuSet::of_thread();
  if (own == cpus_) return;
  const std::lock_guard lock(bindings_mutex);
  if (!live_bindings().contains(this)) return;
  // OpenMP ends and starts threads whenever the size of its team changes, so the entries of ended ones must go.
  if (before_.size() >= CpuSet::kMaxCpus)
    std::erase_if(before_, [](const auto& each) { return !is_our_thread(each.first); });
  before_.try_emplace(this_thread_id(), own);
  cpus_.bind();
}

void Binding::add_thread_once() {
  thread_local std::uint64_t added_to = 0;
  if (std::exchange(added_to, id_) != id_) add_thread();
}

void Binding::release() {
  const std::lock_guard lock(bindings_mutex);
  if (live_bindings().erase(this) == 0) return;
  // Threads that have inherited these CPUs may belong to another job, if one has the same.
  if (!is_held(cpus_)) {
    for (const pid_t thread : all_threads()) before_.try_emplace(thread, afterwards_);
  }
  for (const auto& [thread, cpus] : before_) {
    if (is_our_thread(thread) && CpuSet::of_thread(thread) == cpus_) cpus.bind(thread);
  }
}

}  // namespace symfuse::detail
