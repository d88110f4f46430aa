#include "openshmem/held_writes.h"

#include <sched.h>
#include <sys/mman.h>

#include <atomic>
#include <filesystem>
#include <utility>

#include "base/errors.h"

namespace symfuse::openshmem {
namespace {

/// Counts the starts and the ends of holds, so it is odd during one.
std::atomic<unsigned> hold_phase{0};
struct sigaction programs_action {};

/// A write that fails again after a hold has ended was not stopped by it, and is the program's own fault.
void on_fault(int signal, siginfo_t* info, void* context) {
  [[gnu::tls_model("initial-exec")]] static thread_local unsigned retried_in = 0;
  if (info->si_code == SEGV_ACCERR) {
    unsigned phase = hold_phase;
    for (; phase % 2 != 0; phase = hold_phase) ::sched_yield();
    if (std::exchange(retried_in, phase) != phase) return;
  }
  const bool is_handled = programs_action.sa_handler != SIG_DFL && programs_action.sa_handler != SIG_IGN;
  if (!is_handled || (programs_action.sa_flags & SA_RESETHAND) != 0) std::signal(signal, SIG_DFL);
  if (!is_handled) {
    ::raise(signal);
  } else if ((programs_action.sa_flags & SA_SIGINFO) != 0) {
    programs_action.sa_sigaction(signal, info, context);
  } else {
    programs_action.sa_handler(signal);
  }
}

void install_handler() {
  struct sigaction action {};
  ::sigaction(SIGSEGV, nullptr, &action);
  if (action.sa_sigaction == on_fault) return;
  programs_action = action;
  action.sa_sigaction = on_fault;
  action.sa_flags = (action.sa_flags & SA_NODEFER) | SA_SIGINFO | SA_ONSTACK;
  ::sigaction(SIGSEGV, &action, nullptr);
}

}  // namespace

bool has_other_threads() {
  std::error_code unknown;
  return std::filesystem::hard_link_count("/proc/self/task", unknown) != 3;  // Two links, and one for each thread.
}

HeldWrites::HeldWrites(std::span<std::byte> pages) : pages_(pages) {
  install_handler();
  ++hold_phase;
  if (::mprotect(pages.data(), pages.size(), PROT_READ) == 0) return;
  ++hold_phase;
  detail::fail_system("protect the global variables while they move");
}

HeldWrites::~HeldWrites() {
  ::mprotect(pages_.data(), pages_.size(), PROT_READ | PROT_WRITE);
  ++hold_phase;
}

}  // namespace symfuse::openshmem
