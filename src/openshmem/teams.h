#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "openshmem/set_teams.h"
#include "symfuse/openshmem/shmem/teams.h"
#include "symfuse/team.h"

struct symfuse_shmem_team {
  std::optional<symfuse::Team> team;  ///< None once it is destroyed.
  std::vector<int> pes;               ///< The members' numbers in the job.
  shmem_team_config_t config{};
};

/// All contexts share the PE's transport, so one is no more than its team's numbering.
struct symfuse_shmem_ctx {
  const symfuse_shmem_team* team = nullptr;  ///< Null once it is destroyed.
};

namespace symfuse::openshmem {

/// What the handles point to. A destroyed record stays until it is used again, so that a stale handle is an error.
template <class Record>
class Records {
 public:
  Record* add(Record record) {
    if (free_.empty()) return &all_.emplace_back(std::move(record));
    Record* const reused = free_.front();
    free_.pop_front();
    *reused = std::move(record);
    return reused;
  }

  void remove(Record* record) {
    *record = {};
    free_.push_back(record);
  }

  std::deque<Record>& all() { return all_; }

 private:
  std::deque<Record> all_;
  std::deque<Record*> free_;
};

/// This PE's teams and contexts. Any thread may call.
class Teams {
 public:
  /// Collective. `neighbour` is the first of the PEs whose memory this one maps.
  Teams(const Team& world, int neighbour);

  /// These throw unless the handle is valid.
  const symfuse_shmem_team& operator[](shmem_team_t team) const;
  const symfuse_shmem_team& operator[](shmem_ctx_t ctx) const;

  shmem_team_t handle_of(const symfuse_shmem_team& team) const;
  shmem_team_t add(const Team& team, shmem_team_config_t config);
  shmem_ctx_t add_context(shmem_team_t team);
  /// Its contexts go with it.
  void remove(shmem_team_t team);
  void remove(shmem_ctx_t ctx);

  SetTeams& for_active_set(const SetTeams::Key& key);

 private:
  symfuse_shmem_team world_;
  symfuse_shmem_team shared_;
  std::mutex mutex_;
  Records<symfuse_shmem_team> teams_;
  Records<symfuse_shmem_ctx> contexts_;
  std::map<SetTeams::Key, SetTeams> active_sets_;
};

}  // namespace symfuse::openshmem
