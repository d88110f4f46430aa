#include "base/doorbell.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

#include <climits>

namespace symfuse::detail {
namespace {

using namespace std::chrono_literals;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

bool spin_until(FunctionRef<bool()> ready, Spin spin) {
  const bool own_core = spin == Spin::kOwnCore;
  const int polls = own_core ? 256 : 1;
  // Even with a core of its own a thread yields every few microseconds, in case another program took its peer's.
  for (Clock::time_point end{};; sched_yield()) {
    for (int poll = 0; poll < polls; ++poll, relax()) {
      if (ready()) return true;
    }
    const Clock::time_point now = Clock::now();
    if (end == Clock::time_point{}) end = now + (own_core ? 2000us : 200us);
    if (now >= end) return false;
  }
}

void Doorbell::sleep(FunctionRef<bool()> ready, Clock::duration longest) {
  sleepers_.fetch_add(1);
  const std::uint32_t rings = rings_.load();
  if (!ready()) {
    const timespec timeout{longest / 1s, longest % 1s / 1ns};
    // Not FUTEX_PRIVATE_FLAG, and so not std::atomic::wait: the ringer may be another process.
    syscall(SYS_futex, &rings_, FUTEX_WAIT, rings, &timeout, nullptr, 0);
  }
  sleepers_.fetch_sub(1);
}

void Doorbell::wait(FunctionRef<bool()> ready, Spin spin) {
  while (!spin_until(ready, spin)) sleep(ready, 1h);
}

void Doorbell::wake() {
  rings_.fetch_add(1);
  syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace symfuse::detail
