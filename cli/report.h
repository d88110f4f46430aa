#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace symfuse::cli {

/// The outcome of one case of a workload.
struct Report {
  using Value = std::variant<std::int64_t, double, std::string, std::vector<std::int64_t>>;

  std::string workload;
  std::string shape;  ///< In words.
  /// Further lines of text, as label and content.
  std::vector<std::pair<std::string, std::string>> lines;
  /// The shape and the further lines, for JSON.
  std::vector<std::pair<std::string, Value>> fields;

  int pes = 0;
  int threads = 0;
  std::string isa;
  int calls = 0;
  double seconds = 0;
  double rate = 0;
  std::string rate_unit;

  struct Check {
    bool passed;
    double error;
    std::string detail;
  };
  std::optional<Check> check;

  void print(bool json) const;
};

/// "1 token", "2 tokens".
std::string counted(std::int64_t count, std::string_view noun);

/// Runs `body`. An exception becomes a line on standard error and an exit status; with `quiet`, only the status.
int report_errors(const std::function<int()>& body, bool quiet = false);

/// Shows on a terminal what the program is busy with, in place of what it showed before. Empty text clears it.
void show_progress(std::string_view text);

}  // namespace symfuse::cli
