// An active set becomes a team when it is first used. Only its members make that call, so they meet through pSync.

#include <algorithm>
#include <bit>
#include <cstring>

#include "openshmem/members.h"
#include "openshmem/remote.h"
#include "symfuse/openshmem/shmem/deprecated.h"

namespace symfuse::openshmem {
namespace {

/// An all-gather that needs no memory but pSync, and leaves that as it was: a counter for each round of a
/// dissemination barrier, and then room for a message.
class Meeting {
 public:
  Meeting(const Library& library, std::string_view routine, std::span<const int> pes, long* sync)
      : library_(library),
        routine_(routine),
        pes_(pes),
        rank_(std::find(pes.begin(), pes.end(), library.pe) - pes.begin()),
        sync_(library.memory.writable(sync, SHMEM_SYNC_SIZE * sizeof *sync)) {}

  void all_gather(std::span<std::byte> all, std::span<const std::byte> mine) const {
    std::byte* const outbox = word(kRounds, library_.pe).mapped();
    for (std::size_t done = 0; done < mine.size(); done += kMessageBytes) {
      const std::size_t bytes = std::min(mine.size() - done, kMessageBytes);
      std::memcpy(outbox, &mine[done], bytes);
      barrier();
      for (std::size_t rank = 0; rank < pes_.size(); ++rank) {
        library_.world.get(all.subspan(rank * mine.size() + done, bytes),
                           word(kRounds, pes_[rank]).array(kMessageBytes), pes_[rank]);
      }
      barrier();
      std::memset(outbox, 0, bytes);
    }
  }

 private:
  using Word = std::uint64_t;

  static constexpr int kRounds = std::bit_width(unsigned{kMaxPes - 1});
  static constexpr std::size_t kMessageBytes = (SHMEM_SYNC_SIZE - kRounds) * sizeof(Word);
  static_assert(SHMEM_SYNC_VALUE == 0 && kRounds < SHMEM_SYNC_SIZE);

  Target word(int index, int pe) const { return {{sync_.area, sync_.offset + index * int64_t{sizeof(Word)}}, pe}; }

  void barrier() const {
    for (std::size_t round = 0, distance = 1; distance < pes_.size(); ++round, distance *= 2) {
      const int index = static_cast<int>(round);
      const Target counter = word(index, library_.pe);
      library_.port.put_signal({}, {}, word(index, 0).region(sizeof(Word)), 1, SignalOp::kAdd,
                               pes_[(rank_ + distance) % pes_.size()]);
      const auto arrived = [&] { return fetch<AtomicOp::kFetch, Word>(library_, counter) != 0; };
      library_.port.await(routine_, arrived, pes_[(rank_ + pes_.size() - distance) % pes_.size()]);
      fetch<AtomicOp::kAdd>(library_, counter, ~Word{0});
    }
  }

  const Library& library_;
  std::string_view routine_;
  std::span<const int> pes_;
  std::size_t rank_;
  Place sync_;
};

/// Returns the stride.
int check(const Library& library, const Members::ActiveSet& set) {
  const int64_t stride = set.size == 1 ? 1 : int64_t{1} << std::clamp(set.log_stride, 0, 31);
  const int64_t last = set.start + stride * (set.size - int64_t{1});
  require(set.start >= 0 && set.log_stride >= 0 && set.size > 0 && last < library.pes,
          "the active set of PE_start {}, logPE_stride {} and PE_size {} is out of range; the job has PEs 0 to {}",
          set.start, set.log_stride, set.size, library.pes - 1);
  require(library.pe >= set.start && library.pe <= last && (library.pe - set.start) % stride == 0,
          "this PE is not in the active set of PE_start {}, logPE_stride {} and PE_size {}", set.start, set.log_stride,
          set.size);
  library.memory.writable(set.sync, sizeof *set.sync);
  return static_cast<int>(stride);
}

}  // namespace

void with_team_for(Library& library, const char* routine, const Members::ActiveSet& set,
                   detail::FunctionRef<void(const Team&)> body) {
  const int stride = check(library, set);
  if (set.size == library.pes && !library.threads_anywhere) return body(library.world);
  SetTeams& teams = library.teams.for_active_set({set.start, stride, set.size});
  const Meeting meeting(library, unprofiled(routine), teams.pes(), set.sync);
  const auto all_gather = [&](std::span<std::byte> all, std::span<const std::byte> mine) {
    meeting.all_gather(all, mine);
  };

  // Threads may use one set at once if each has its own pSync, and then each needs its own team. Unless this pSync has
  // one, the first member picks it. A borrowed team is free on the others once they end a call that the first has
  // ended.
  SetTeams::Turn turn;
  std::optional<int> index = library.threads_anywhere ? teams.owned_by(set.sync) : 0;
  if (!index) {
    const int pick = library.pe == set.start ? teams.pick(turn) : 0;
    std::vector<int> picks(set.size);
    all_gather(std::as_writable_bytes(std::span(picks)), std::as_bytes(std::span(&pick, 1)));
    teams.take(index.emplace(picks.front()), set.sync, turn);
  }
  std::optional<Team>& team = teams[*index].team;
  if (!team) team = library.port.form_team(teams.pes(), all_gather);
  body(*team);
}

}  // namespace symfuse::openshmem
