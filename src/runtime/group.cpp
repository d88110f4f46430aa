#include "runtime/group.h"

#include <algorithm>
#include <utility>

namespace symfuse::detail {

Team Group::make_team(std::shared_ptr<Job> job, std::vector<int> pes, std::unique_ptr<Segment> control, Limits limits,
                      bool is_world) {
  // A forked child must not say goodbye in the PE's name, and it has none of the threads that a destructor would join.
  const auto destroy = [](Group* group) {
    if (!group->job().is_in_forked_child()) delete group;
  };
  return Team({new Group(std::move(job), std::move(pes), std::move(control), limits, is_world), destroy});
}

Group::Group(std::shared_ptr<Job> job, std::vector<int> pes, std::unique_ptr<Segment> control, Limits limits,
             bool is_world)
    : job_(std::move(job)),
      pes_(std::move(pes)),
      rank_(static_cast<int>(std::find(pes_.begin(), pes_.end(), job_->pe()) - pes_.begin())),
      is_world_(is_world),
      on_one_host_(std::all_of(pes_.begin(), pes_.end(), [&](int pe) { return control->base(pe) != nullptr; })),
      are_all_apart_(job_->board().hosts().are_all_apart(pes_)),
      is_mapped_(std::all_of(pes_.begin(), pes_.end(),
                             [&](int pe) { return job_->transport().peer_pointer(pe, {control.get()}) != nullptr; })),
      workspace_limit_(limits.workspace_bytes),
      timeout_(limits.timeout),
      mailbox_(job_->transport(), std::move(control), pes_, rank_, job_->network() != nullptr) {}

Group::~Group() { job_->settle(); }  // Queued transfers refer to the segments.

int Group::members_on_this_machine() const {
  return static_cast<int>(std::ranges::count_if(pes_, [&](int pe) { return job_->board().hosts().same_machine(pe); }));
}

void Group::set_timeout(Seconds timeout) {
  timeout_.store(timeout, std::memory_order_relaxed);
  if (is_world_ && job_->network() != nullptr) job_->network()->set_timeout(timeout);
}

void Group::close() {
  job_->quiet();
  closed_ = true;
  workspace_.reset();
  lockstep_halves_.reset();
  operator_state_.clear();
  if (is_world_) job_->close();
}

}  // namespace symfuse::detail
