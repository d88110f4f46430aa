#include "options.h"
#include "report.h"

int main(int argc, char** argv) {
  using namespace symfuse::cli;
  return report_errors([&] {
    return std::visit([](const auto& flags) { return execute(flags); }, parse_command_line({argv + 1, argv + argc}));
  });
}
