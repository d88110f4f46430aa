#pragma once

#include <sys/types.h>

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "base/arithmetic.h"
#include "base/doorbell.h"

namespace symfuse::detail {

enum class Activity { kCall, kCompute, kTransfer, kWait };

/// What a call works on. Every event of the call shows it.
struct Subject {
  std::string_view layer{};  ///< From `Trace::keep`, or empty.
  int64_t tokens = -1;       ///< On this PE, if the call has any such thing.
};

/// One PE's part of a timeline in the Chrome trace format, which Perfetto opens.
class Trace {
 public:
  /// Empties the file. Every PE of the job must have done so before any of them ends.
  Trace(const std::string& path, int pe);

  /// A copy of `text` that lives as long as the trace.
  std::string_view keep(const std::string& text);

  /// `name` is a string literal.
  void record(Activity activity, std::string_view name, Subject subject, Clock::time_point start);

  /// Adds this PE's events to the file, which is valid JSON before and after. So PEs need not wait for each other, and
  /// the timeline of a failed job shows those that survived.
  void append_to_file() noexcept;

 private:
  struct Event {
    Activity activity;
    pid_t thread;
    std::string_view name;
    Subject subject;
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
  std::set<std::string> kept_;
};

/// Where events go, if anywhere, and what they are about.
struct Tracer {
  Trace* trace = nullptr;
  Subject subject{};
};

/// Records its own lifetime. Without a trace it costs a test of a pointer.
class Traced {
 public:
  Traced(const Tracer& tracer, Activity activity, std::string_view name) : trace_(tracer.trace) {
    if (trace_ != nullptr) event_.emplace(Event{activity, name, tracer.subject, Clock::now()});
  }
  Traced(const Traced&) = delete;
  Traced& operator=(const Traced&) = delete;
  ~Traced() {
    if (event_) trace_->record(event_->activity, event_->name, event_->subject, event_->start);
  }

 private:
  struct Event {
    Activity activity;
    std::string_view name;
    Subject subject;
    Clock::time_point start;
  };

  Trace* const trace_;
  std::optional<Event> event_;
};

}  // namespace symfuse::detail
