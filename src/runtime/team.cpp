// A team's queries and its collective calls.

#include "symfuse/team.h"

#include <algorithm>

#include "base/errors.h"
#include "runtime/collective.h"
#include "runtime/gpu/team_gpu.h"
#include "symfuse/lockstep.h"

namespace symfuse {

using detail::Collective;
using detail::fail;
using detail::Group;
using detail::require;
using detail::Signature;
using detail::TeamGpu;

Group& Team::group() const {
  require(group_ != nullptr, "this Team has been moved from");
  return *group_;
}

int Team::pe() const { return group().rank(); }
int Team::size() const { return group().size(); }
int Team::threads() const { return group().job().pool().threads(); }
std::string_view Team::isa() const { return group().job().kernels().isa; }
Seconds Team::timeout() const { return group().timeout(); }

int Team::job_pe(int pe) const {
  require(pe >= 0 && pe < size(), "PE {} is out of range in a team of {}", pe, size());
  return group_->pes()[pe];
}

void Team::set_timeout(Seconds timeout) const {
  detail::check_timeout(timeout);
  group().set_timeout(timeout);
}

Lockstep::Lockstep(Team team) : team_(std::move(team)) { Group::of(team_).count_locksteps(1); }
Lockstep::~Lockstep() { Group::of(team_).count_locksteps(-1); }

std::shared_ptr<const detail::Region> Team::allocate(std::int64_t count, std::int64_t element_size,
                                                     std::string_view tag, const AllocOptions& options) const {
  const Device device = options.device;
  Region region;
  std::uint64_t id = 0;
  Collective::run(group(), "alloc", [&](Collective& call) {
    call.open([&](Signature& signature) {
      require(count >= 0, "the count is {}, expected 0 or more", count);
      if (count > (std::int64_t{1} << 62) / element_size) {
        fail(ErrorCode::kOutOfMemory, "out of memory: {} elements of {} bytes overflow the address space", count,
             element_size);
      }
      signature.add("count", count)
          .add("element bytes", element_size)
          .add("elements", tag)
          .add("row_shape", options.row_shape);
      if (!device.is_cpu()) TeamGpu::join(call, signature, device);
    });
    const std::int64_t bytes = count * element_size;
    if (device.is_cpu()) {
      const auto block = group_->heap().allocate(call, bytes);
      region = {block.address.segment, block.address.offset, bytes, block.address.local()};
      id = block.id;
    } else {
      const auto block = TeamGpu::of(*group_).heap.allocate(call, bytes);
      region = {nullptr, block.address.offset, bytes, block.address.local(), block.address.segment};
      id = block.id;
    }
  });
  const auto drop = [group = group_, id](const Region* dropped) {
    if (group->job().is_in_forked_child()) return;
    dropped->gpu_segment != nullptr ? TeamGpu::of(*group).heap.drop(id) : group->heap().drop(id);
    delete dropped;
  };
  return {new Region(region), drop};
}

void Team::barrier() const {
  Collective::run(group(), "barrier", [](Collective& call) {
    call.job().quiet();
    call.job().check_usable();
    call.together([] {});
  });
}

std::optional<Team> Team::split(int color, int key, const TeamOptions& options) const {
  struct Wish {
    int color;
    int key;
    Group::Limits limits;
  };
  const Wish mine{
      color, key, {options.workspace_bytes.value_or(group().workspace_limit()), options.timeout.value_or(timeout())}};
  std::optional<Team> team;
  Collective::run(group(), "split", [&](Collective& call) {
    call.together([&] {
      detail::check_workspace(mine.limits.workspace_bytes);
      detail::check_timeout(mine.limits.timeout);
    });
    const std::vector<Wish> wishes = call.all_gather(mine);
    std::vector<int> members;
    for (int rank = 0; rank < size(); ++rank) {
      if (color >= 0 && wishes[rank].color == color) members.push_back(rank);
    }
    std::stable_sort(members.begin(), members.end(), [&](int a, int b) { return wishes[a].key < wishes[b].key; });
    std::vector<int> pes(members.size());
    std::transform(members.begin(), members.end(), pes.begin(), [&](int rank) { return job_pe(rank); });
    call.together([&] {
      const std::int64_t first =
          members.empty() ? mine.limits.workspace_bytes : wishes[members[0]].limits.workspace_bytes;
      if (first == mine.limits.workspace_bytes) return;
      fail(ErrorCode::kMismatch, "its workspace is {} bytes, and PE {}'s is {}", mine.limits.workspace_bytes, pes[0],
           first);
    });
    auto control = call.job().make_segment(call, members, pes, Group::control_bytes(call.job(), std::ssize(pes)),
                                           "a team", detail::Completion::kByReader);
    if (control) team = Group::make_team(group_->shared_job(), std::move(pes), std::move(control), mine.limits, false);
  });
  return team;
}

void Team::refuse(std::string_view call, const std::string& reason) const {
  Collective::run(group(), call, [&](Collective& refused) {
    refused.together([&] { throw Error(ErrorCode::kInvalidArgument, reason); });
  });
  __builtin_unreachable();
}

void Team::close() const {
  Collective::run(group(), "close", [](Collective& call) {
    call.job().quiet();
    call.job().check_usable();
    call.together([] {});
    TeamGpu::close(call);
    call.group().close();
  });
}

void Team::abort(const std::string& reason) const {
  detail::Job& job = group().job();
  if (job.is_in_forked_child()) return;
  job.board().fail({ErrorCode::kAborted, fmt::format("PE {} aborted the job: {}", job.pe(), reason), job.pe()});
  job.quiet();
}

}  // namespace symfuse
