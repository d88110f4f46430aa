#include "runtime/bootstrap/bootstrap.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/errors.h"
#include "runtime/bootstrap/rendezvous.h"

namespace symfuse::detail {
namespace {

class CallbackBootstrap final : public Bootstrap {
 public:
  CallbackBootstrap(const Identity& identity, decltype(InitOptions::all_gather) all_gather)
      : Bootstrap(identity.pe, identity.pes), all_gather_(std::move(all_gather)) {}

  void all_gather_bytes(std::span<std::byte> all, std::span<const std::byte> mine) override { all_gather_(all, mine); }

 private:
  decltype(InitOptions::all_gather) all_gather_;
};

}  // namespace

void Bootstrap::together(FunctionRef<void()> step) {
  ErrorRecord mine;
  try {
    step();
  } catch (...) {
    mine = ErrorRecord(attribute(current_error(), "init", rank_));
  }
  // Records are large and failures rare, so the codes go first.
  const std::vector<int> codes = all_gather(mine.code);
  const auto failed = std::find_if(codes.begin(), codes.end(), [](int code) { return code != 0; });
  if (failed != codes.end()) throw all_gather(mine)[failed - codes.begin()].to_error();
}

ErrorRecord::ErrorRecord(const Error& error) : code(static_cast<int>(error.code())), pe(error.pe().value_or(-1)) {
  std::string_view(error.what()).copy(message, sizeof message - 1);
}

Error ErrorRecord::to_error() const {
  return {static_cast<ErrorCode>(code), std::string(message, ::strnlen(message, sizeof message)),
          pe >= 0 ? std::optional(pe) : std::nullopt};
}

Error attribute(const Error& error, std::string_view call, int pe) {
  const std::string_view what = error.what();
  // A message about one token reads "PE 1, token 17: ...".
  return {error.code(), fmt::format("{}: PE {}{} {}", call, pe, what.starts_with("token ") ? "," : ":", what), pe};
}

std::string name_pes(const std::vector<int>& pes) {
  constexpr std::size_t kLongest = 16;
  if (pes.size() == 1) return fmt::format("PE {}", pes[0]);
  const std::size_t listed = std::min(pes.size() - 1, kLongest);
  std::string text = "PEs";
  for (std::size_t i = 0; i < listed; ++i) text += fmt::format("{} {}", i == 0 ? "" : ",", pes[i]);
  if (listed + 1 == pes.size()) return fmt::format("{} and {}", text, pes.back());
  return fmt::format("{} and {} more", text, pes.size() - listed);
}

std::unique_ptr<Bootstrap> make_bootstrap(const Identity& identity, const InitOptions& options) {
  if (options.all_gather) return std::make_unique<CallbackBootstrap>(identity, options.all_gather);
  if (identity.pes > 1) return identity.pe == 0 ? host_rendezvous(identity) : join_rendezvous(identity);
  return std::make_unique<CallbackBootstrap>(identity, [](std::span<std::byte> all, std::span<const std::byte> mine) {
    std::copy(mine.begin(), mine.end(), all.begin());
  });
}

}  // namespace symfuse::detail
