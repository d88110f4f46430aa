#pragma once

#include <sys/types.h>

#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "base/arithmetic.h"
#include "base/doorbell.h"

namespace symfuse::detail {

enum class Activity { kCall, kCompute, kTransfer, kWait };

/// One PE's part of a timeline in the Chrome trace format, which Perfetto opens.
class Trace {
 public:
  /// Empties the file. Every PE of the job must have done so before any of them ends.
  Trace(const std::string& path, int pe);

  /// `name` is a string literal.
  void record(Activity activity, std::string_view name, Clock::time_point start);

  /// Adds this PE's events to the file, which is valid JSON before and after. So PEs need not wait for each other, and
  /// the timeline of a failed job shows those that survived.
  void append_to_file() noexcept;

 private:
  struct Event {
    Activity activity;
    pid_t thread;
    std::string_view name;
    Clock::time_point start;
    Clock::time_point end;
  };

  std::string to_json() const;

  const std::string path_;
  const int pe_;
  std::mutex mutex_;
  std::deque<Event> events_;
  int64_t forgotten_ = 0;
  std::map<pid_t, std::string> thread_names_;
};

/// Records its own lifetime. Without a trace it costs a test of a pointer.
class Traced {
 public:
  Traced(Trace* trace, Activity activity, std::string_view name) : trace_(trace), activity_(activity), name_(name) {
    if (trace_ != nullptr) start_ = Clock::now();
  }
  Traced(const Traced&) = delete;
  Traced& operator=(const Traced&) = delete;
  ~Traced() {
    if (trace_ != nullptr) trace_->record(activity_, name_, start_);
  }

 private:
  Trace* trace_;
  Activity activity_;
  std::string_view name_;
  Clock::time_point start_;
};

}  // namespace symfuse::detail
