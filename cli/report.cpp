#include "report.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include <nlohmann/json.hpp>

#include <symfuse/error.h>

#include "usage_error.h"

namespace symfuse::cli {
namespace {

std::string format_time(double seconds) {
  if (seconds >= 1) return fmt::format("{:.3f} s", seconds);
  return seconds >= 1e-3 ? fmt::format("{:.2f} ms", seconds * 1e3) : fmt::format("{:.1f} us", seconds * 1e6);
}

void print_json(const Report& report) {
  nlohmann::ordered_json json = {
      {"workload", report.workload}, {"pes", report.pes}, {"threads", report.threads}, {"isa", report.isa}};
  for (const auto& field : report.fields)
    std::visit([&](const auto& value) { json[field.first] = value; }, field.second);
  json.update({{"calls", report.calls},
               {"seconds", report.seconds},
               {"rate", report.rate},
               {"rate_unit", report.rate_unit},
               {"error", nullptr},
               {"verified", nullptr}});
  if (report.check) json.update({{"error", report.check->error}, {"verified", report.check->passed}});
  fmt::print("{}\n", json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

void print_text(const Report& report) {
  const auto line = [](std::string_view label, std::string_view text) { fmt::print("  {:<9}{}\n", label, text); };
  fmt::print("{}: {}\n", report.workload, report.shape);
  line("job", fmt::format("{} of {}, {}", counted(report.pes, "PE"), counted(report.threads, "thread"), report.isa));
  line("time",
       fmt::format("{} (median of {}, slowest PE)", format_time(report.seconds), counted(report.calls, "call")));
  line("rate", fmt::format("{:.4g} {}", report.rate, report.rate_unit));
  for (const auto& [label, text] : report.lines) line(label, text);
  if (report.check) line("error", report.check->detail);
  line("verdict", !report.check ? "not checked" : report.check->passed ? "PASS (verified)" : "FAIL");
}

}  // namespace

void Report::print(bool json) const {
  show_progress("");
  json ? print_json(*this) : print_text(*this);
  if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category(), "cannot write the report");
}

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

int report_errors(const std::function<int()>& body, bool quiet) {
  const auto say = [&](const std::exception& error, int status) {
    show_progress("");
    if (!quiet) fmt::print(stderr, "symfuse: {}\n", error.what());
    return status;
  };
  try {
    return body();
  } catch (const UsageError& error) {
    return say(error, kBadInput);
  } catch (const Error& error) {
    const bool bad_input = error.code() == ErrorCode::kInvalidArgument || error.code() == ErrorCode::kMismatch;
    return say(error, bad_input ? kBadInput : kFailure);
  } catch (const std::exception& error) {
    return say(error, kFailure);
  }
}

void show_progress(std::string_view text) {
  const char* terminal = std::getenv("TERM");
  if (::isatty(STDERR_FILENO) == 0 || (terminal != nullptr && std::string_view(terminal) == "dumb")) return;
  fmt::print(stderr, "\r\033[K{}", text);
}

}  // namespace symfuse::cli
