#include <algorithm>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/errors.h"
#include "runtime/init.h"

namespace symfuse {
namespace detail {
namespace {

/// Where the threads of `run_threads` find each other, and leave the first exception.
class Meeting {
 public:
  explicit Meeting(int pes) : pes_(pes) {}

  void all_gather(int pe, std::span<std::byte> all, std::span<const std::byte> mine) {
    std::unique_lock lock(mutex_);
    const int round = arrivals_ / pes_;
    std::vector<std::byte>& parts = parts_[round % 2];
    parts.resize(all.size());
    std::copy(mine.begin(), mine.end(), &parts[pe * mine.size()]);
    if (++arrivals_ % pes_ == 0) changed_.notify_all();
    changed_.wait(lock, [&] { return arrivals_ / pes_ > round || error_; });
    if (arrivals_ / pes_ == round) fail(ErrorCode::kPeerLost, "init: another PE failed to start");
    std::copy(parts.begin(), parts.end(), all.begin());
  }

  /// Keeps the exception being handled, if it is the first.
  void note_exception() {
    const std::lock_guard lock(mutex_);
    if (!error_) error_ = std::current_exception();
    changed_.notify_all();
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int pes_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::byte> parts_[2];
  int arrivals_ = 0;
  std::exception_ptr error_;
};

}  // namespace
}  // namespace detail

void run_threads(int pes, const std::function<void(Team&)>& body, const InitOptions& options) {
  detail::require(pes >= 1 && pes <= kMaxPes, "a job has 1 to {} PEs, not {}", kMaxPes, pes);
  detail::Meeting meeting(pes);
  const auto mapper = std::make_shared<detail::Mapper>();
  const auto run_pe = [&](int pe) {
    std::optional<Team> world;
    try {
      InitOptions mine = options;
      mine.pe = pe;
      mine.pes = pes;
      mine.all_gather = [&](auto all, auto part) { meeting.all_gather(pe, all, part); };
      world = detail::init(mine, mapper);
      Team handle = *world;
      body(handle);
    } catch (...) {
      meeting.note_exception();
      if (world) world->abort(detail::current_error().what());
    }
  };

  std::vector<std::thread> threads;
  try {
    for (int pe = 0; pe < pes; ++pe) threads.emplace_back(run_pe, pe);
  } catch (...) {
    meeting.note_exception();
  }
  for (std::thread& thread : threads) thread.join();
  meeting.rethrow();
}

}  // namespace symfuse
