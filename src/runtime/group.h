#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "runtime/heap.h"
#include "runtime/job.h"
#include "runtime/mailbox.h"
#include "symfuse/team.h"

namespace symfuse::detail {

/// What stands behind a `Team`. A *rank* is a PE's number in the team.
class Group {
 public:
  struct Limits {
    int64_t workspace_bytes;
    Seconds timeout;
  };

  /// `pes` are the members' numbers in the job, and `control` holds their `Mailbox`es.
  static Team make_team(std::shared_ptr<Job> job, std::vector<int> pes, std::unique_ptr<Segment> control, Limits limits,
                        bool is_world);
  static int64_t control_bytes(const Job& job, int64_t members) {
    return Mailbox::bytes_for(members, job.network() != nullptr);
  }
  static Group& of(const Team& team) { return team.group(); }

  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  Job& job() const { return *job_; }
  const std::shared_ptr<Job>& shared_job() const { return job_; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(pes_.size()); }
  std::span<const int> pes() const { return pes_; }
  Heap& heap() { return heap_; }

  /// Whether all members are neighbours: processes of one host that can share memory.
  bool on_one_host() const { return on_one_host_; }
  /// Whether no two are.
  bool are_all_apart() const { return are_all_apart_; }
  /// Whether every member has a `peer_pointer` to every other. If not, operators send few and large messages.
  bool is_mapped() const { return is_mapped_; }

  /// Those that draw on the same memory as this PE, which is one of them.
  int members_on_this_machine() const;

  /// A `T`, made from `args` on first use, that lives as long as the team, closed or not. Any thread may ask.
  template <class T, class... Args>
  T& extension(Args&&... args) {
    const std::lock_guard lock(extending_);
    return extensions_.get<T>(std::forward<Args>(args)...);
  }

  Seconds timeout() const { return timeout_.load(std::memory_order_relaxed); }
  /// The same for a `Wait`, where zero does not mean "for ever".
  Seconds patience() const { return timeout().count() == 0 ? Deadline::kNever : timeout(); }
  void set_timeout(Seconds timeout);
  int64_t workspace_limit() const { return workspace_limit_; }

  void count_locksteps(int change) { locksteps_ += change; }

  /// Throws if the job has failed, or it or the team has been closed.
  void check_usable() const {
    job_->check_usable();
    if (closed_.load(std::memory_order_relaxed)) throw Error(ErrorCode::kClosed, "the team has been closed");
  }

  void close();

 private:
  friend class Collective;

  Group(std::shared_ptr<Job> job, std::vector<int> pes, std::unique_ptr<Segment> control, Limits limits, bool is_world);
  ~Group();

  const std::shared_ptr<Job> job_;
  const std::vector<int> pes_;
  const int rank_;
  const bool is_world_;
  const bool on_one_host_;
  const bool are_all_apart_;
  const bool is_mapped_;
  const int64_t workspace_limit_;
  std::atomic<Seconds> timeout_;
  std::atomic<bool> closed_{false};
  std::atomic<int> locksteps_{0};
  Heap heap_;
  std::recursive_mutex extending_;
  Extensions extensions_;

  // The collective under way has the use of everything below.
  std::atomic<bool> busy_{false};
  Mailbox mailbox_;
  std::unique_ptr<Segment> workspace_;
  std::unique_ptr<Segment> lockstep_halves_;
  int64_t lockstep_turns_ = 0;
  Extensions operator_state_;
};

}  // namespace symfuse::detail
