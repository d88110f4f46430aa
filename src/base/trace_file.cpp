// Writes a trace.

#include <fcntl.h>
#include <sys/file.h>

#include <array>
#include <filesystem>
#include <iterator>

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/file_descriptor.h"
#include "base/trace.h"

namespace symfuse::detail {
namespace {

constexpr std::string_view kOpening =
    R"({"traceEvents":[{"ph":"M","pid":0,"name":"process_name","args":{"name":"PE 0"}})";
constexpr std::string_view kClosing = "\n]}\n";

bool write_at(const FileDescriptor& file, std::string_view text, off_t offset) {
  while (!text.empty()) {
    const ssize_t written = ::pwrite(file.get(), text.data(), text.size(), offset);
    if (written <= 0) return false;
    text.remove_prefix(written);
    offset += written;
  }
  return true;
}

/// Nothing, or an event's last member.
std::string arguments_of(const Subject& subject) {
  if (subject.tokens < 0) return {};
  nlohmann::json arguments = {{"tokens", subject.tokens}};
  if (!subject.layer.empty()) arguments["layer"] = subject.layer;
  return R"(,"args":)" + arguments.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

Trace::Trace(const std::string& path, int pe) : path_(std::filesystem::absolute(path)), pe_(pe) {
  const FileDescriptor file(::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file || ::flock(file.get(), LOCK_EX) != 0 || ::ftruncate(file.get(), 0) != 0 ||
      !write_at(file, fmt::format("{}{}", kOpening, kClosing), 0)) {
    fail_system(fmt::format("write the trace {}", path));
  }
}

std::string Trace::to_json() const {
  constexpr std::array kCategories = {"call", "compute", "transfer", "wait"};
  const auto microseconds = [](Clock::duration time) {
    return std::chrono::duration<double, std::micro>(time).count();
  };
  std::string json;
  const auto name = [&](std::string_view what, pid_t thread, std::string_view text) {
    json += fmt::format(R"(,{}{{"ph":"M","pid":{},"tid":{},"name":"{}","args":{{"name":"{}"}}}})", '\n', pe_, thread,
                        what, text);
  };
  name("process_name", 0,
       fmt::format("PE {}{}", pe_, forgotten_ > 0 ? fmt::format(" (without its first {} events)", forgotten_) : ""));
  for (const auto& [thread, text] : thread_names_) name("thread_name", thread, text);
  for (const Event& event : events_) {
    json += fmt::format(R"(,{}{{"ph":"X","pid":{},"tid":{},"cat":"{}","name":"{}","ts":{:.3f},"dur":{:.3f}{}}})", '\n',
                        pe_, event.thread, kCategories[static_cast<int>(event.activity)], event.name,
                        microseconds(event.start.time_since_epoch()), microseconds(event.end - event.start),
                        arguments_of(event.subject));
  }
  return json;
}

void Trace::append_to_file() noexcept {
  const std::lock_guard lock(mutex_);
  const FileDescriptor file(::open(path_.c_str(), O_WRONLY | O_CLOEXEC));
  if (!file || ::flock(file.get(), LOCK_EX) != 0) return;
  const off_t end = ::lseek(file.get(), -std::ssize(kClosing), SEEK_END);
  if (end < 0 || write_at(file, to_json().append(kClosing), end)) return;
  if (::ftruncate(file.get(), end) == 0) write_at(file, kClosing, end);  // The disk is full: keep the others' events.
}

}  // namespace symfuse::detail
