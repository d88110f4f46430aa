#include "runtime/init.h"

#include <numeric>
#include <utility>

#include "base/errors.h"
#include "runtime/group.h"

namespace symfuse {
namespace detail {

Team init(const InitOptions& options, std::shared_ptr<Mapper> mapper) {
  const Identity identity = read_identity(options);
  const std::unique_ptr<Bootstrap> peers = make_bootstrap(identity, options);
  Tuning tuning;
  peers->together([&] { tuning = read_tuning(options); });
  const std::vector<int64_t> workspaces = peers->all_gather(tuning.workspace_bytes);
  for (int pe = 1; pe < identity.pes; ++pe) {
    if (workspaces[pe] == workspaces[0]) continue;
    throw Error(ErrorCode::kMismatch,
                fmt::format("init: PEs disagree: the workspace is {} bytes on PE 0, and {} on PE {}", workspaces[0],
                            workspaces[pe], pe),
                pe);
  }

  auto job = std::make_shared<Job>(*peers, tuning, std::move(mapper));
  std::vector<int> pes(identity.pes);
  std::iota(pes.begin(), pes.end(), 0);
  auto control = job->make_segment(*peers, pes, pes, Mailbox::bytes_for(identity.pes), "a team");
  return Group::make_team(std::move(job), std::move(pes), std::move(control),
                          {tuning.workspace_bytes, identity.timeout}, true);
}

}  // namespace detail

Team init(const InitOptions& options) { return detail::init(options, std::make_shared<detail::Mapper>()); }

}  // namespace symfuse
