#include "base/trace.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

namespace symfuse::detail {
namespace {

/// Of a longer run, the latest are kept.
constexpr std::size_t kMostEvents = 1000000;

/// The library's threads go by their names. A program's could hold anything, which JSON would need escaped.
std::string name_of_this_thread() {
  std::array<char, 16> name{};
  ::pthread_getname_np(::pthread_self(), name.data(), name.size());
  const std::string_view text = name.data();
  return text == "symfuse-worker" ? "worker" : text == "symfuse-copy" ? "copy engine" : "caller";
}

}  // namespace

std::string_view Trace::keep(const std::string& text) {
  const std::lock_guard lock(mutex_);
  return *kept_.insert(text).first;
}

void Trace::record(Activity activity, std::string_view name, Subject subject, Clock::time_point start) {
  const Event event{activity, static_cast<pid_t>(::syscall(SYS_gettid)), name, subject, start, Clock::now()};
  const std::lock_guard lock(mutex_);
  if (!thread_names_.contains(event.thread)) thread_names_[event.thread] = name_of_this_thread();
  events_.push_back(event);
  if (events_.size() <= kMostEvents) return;
  events_.pop_front();
  ++forgotten_;
}

}  // namespace symfuse::detail
