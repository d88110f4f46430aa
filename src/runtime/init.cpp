#include "runtime/init.h"

#include <array>
#include <numeric>
#include <utility>

#include "base/errors.h"
#include "runtime/group.h"

namespace symfuse {
namespace detail {
namespace {

void agree_on(Bootstrap& peers, std::string_view setting, std::string_view value) {
  std::array<char, 32> mine{};
  value.copy(mine.data(), mine.size() - 1);
  auto all = peers.all_gather(mine);
  for (auto& theirs : all) theirs.back() = '\0';  // Anyone may have written to torchrun's store.
  for (int pe = 1; pe < peers.size(); ++pe) {
    if (all[pe] == all[0]) continue;
    throw Error(ErrorCode::kMismatch,
                fmt::format("init: PEs disagree: {} is {} on PE 0, and {} on PE {}", setting, all[0].data(),
                            all[pe].data(), pe),
                pe);
  }
}

}  // namespace

Team init(const InitOptions& options, std::shared_ptr<Mapper> mapper) {
  const Identity identity = read_identity(options);
  const std::unique_ptr<Bootstrap> peers = make_bootstrap(identity, options);
  Tuning tuning;
  peers->together([&] { tuning = read_tuning(options); });
  agree_on(*peers, "the workspace's size", std::to_string(tuning.workspace_bytes));
  agree_on(*peers, "the transport", tuning.transport);

  auto job = std::make_shared<Job>(*peers, identity, tuning, std::move(mapper));
  std::vector<int> pes(identity.pes);
  std::iota(pes.begin(), pes.end(), 0);
  std::unique_ptr<Segment> control;
  try {
    control =
        job->make_segment(*peers, pes, pes, Group::control_bytes(*job, identity.pes), "a team", Completion::kByReader);
  } catch (...) {
    job->board().fail(current_error());  // Others may have finished, and would otherwise blame this PE for leaving.
    throw;
  }
  return Group::make_team(std::move(job), std::move(pes), std::move(control),
                          {tuning.workspace_bytes, identity.timeout}, true);
}

}  // namespace detail

Team init(const InitOptions& options) { return detail::init(options, std::make_shared<detail::Mapper>()); }

}  // namespace symfuse
