#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "symfuse/team.h"

namespace symfuse::openshmem {

/// The teams that have been formed for one active set, by index. The first few belong to a pSync each, and the rest are
/// borrowed for a call, so their number follows that of the threads. Any thread may call.
class SetTeams {
 public:
  /// The first PE, the stride and the size.
  using Key = std::tuple<int, int, int>;
  using Turn = std::unique_lock<std::mutex>;

  struct Entry {
    std::mutex borrowed;
    std::optional<Team> team;
  };

  explicit SetTeams(const Key& key) {
    const auto [start, stride, size] = key;
    for (int rank = 0; rank < size; ++rank) pes_.push_back(start + rank * stride);
  }

  std::span<const int> pes() const { return pes_; }

  Entry& operator[](int index) {
    const std::lock_guard lock(mutex_);
    return entries_[index];
  }

  std::optional<int> owned_by(const void* sync) {
    const std::lock_guard lock(mutex_);
    const auto found = owners_.find(sync);
    return found != owners_.end() ? std::optional(found->second) : std::nullopt;
  }

  /// On the first member: a team that is free. If it is only borrowed, `turn` holds it.
  int pick(Turn& turn) {
    const std::lock_guard lock(mutex_);
    if (given_ < kOwned) return given_++;
    int index = kOwned;
    while (!(turn = Turn(entries_[index].borrowed, std::try_to_lock))) ++index;
    return index;
  }

  /// On every member, with the first one's pick.
  void take(int index, const void* sync, Turn& turn) {
    if (index < kOwned) {
      const std::lock_guard lock(mutex_);
      owners_[sync] = index;
    } else if (!turn) {
      turn = Turn((*this)[index].borrowed);
    }
  }

 private:
  static constexpr int kOwned = 8;

  std::vector<int> pes_;
  std::mutex mutex_;
  std::map<int, Entry> entries_;
  std::map<const void*, int> owners_;
  int given_ = 0;
};

}  // namespace symfuse::openshmem
