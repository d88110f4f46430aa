#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/transport/network/lane.h"

namespace symfuse::detail {

/// A `Lane` on a thread of its own, which sleeps unless it has pieces. One thread at a time calls it.
class LaneThread final : Lane::Reports {
 public:
  explicit LaneThread(int pes);
  LaneThread(const LaneThread&) = delete;
  LaneThread& operator=(const LaneThread&) = delete;
  ~LaneThread();

  /// As in `Lane`. `start` comes after the last `adopt`.
  void adopt(int pe, TlsStream stream) { lane_.adopt(pe, std::move(stream)); }
  void start();
  void add(int pe, const Lane::Piece& piece) { order({pe, piece}); }
  void close(int pe) { order({pe, std::nullopt}); }

  /// It is readable while `pass_on` has something.
  const FileDescriptor& events() const { return has_reported_; }
  /// Makes the lane's reports in the calling thread. Returns whether there were any.
  bool pass_on(Lane::Reports& reports);

 private:
  struct Order {
    int pe;
    std::optional<Lane::Piece> piece;  ///< None to close the connection.
  };

  /// Of a piece, or without a watch, of a connection that has closed.
  struct Report {
    Wire::Watch* watch;
    bool done;
    int pe;
    bool is_tampered;
  };

  void on_ended(Wire::Watch& watch, bool done) noexcept override { report({&watch, done, 0, false}); }
  void on_closed(int pe, bool is_tampered) noexcept override { report({nullptr, false, pe, is_tampered}); }
  void order(const Order& order);
  void report(const Report& report);
  void run();

  Lane lane_;
  const FileDescriptor has_ordered_;
  const FileDescriptor has_reported_;

  std::mutex mutex_;  ///< For the next three, and so that each eventfd is readable exactly while its list has entries.
  std::vector<Order> orders_;
  std::vector<Report> reports_;
  bool is_stopping_ = false;

  std::atomic<bool> has_reports_{false};
  std::vector<Report> passing_on_;
  std::thread thread_;
};

}  // namespace symfuse::detail
