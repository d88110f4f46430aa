#include "runtime/transport/network/lane_thread.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "base/event.h"
#include "base/thread_pool.h"

namespace symfuse::detail {
namespace {

template <class T>
void push(std::vector<T>& list, const T& entry, const FileDescriptor& event) {
  if (list.empty()) ::eventfd_write(event.get(), 1);
  list.push_back(entry);
}

template <class T>
void take_all(std::vector<T>& list, std::vector<T>& taken, const FileDescriptor& event) {
  taken.clear();
  taken.swap(list);
  if (eventfd_t count = 0; !taken.empty()) ::eventfd_read(event.get(), &count);
}

}  // namespace

LaneThread::LaneThread(int pes) : lane_(pes, *this), has_ordered_(open_event()), has_reported_(open_event()) {
  lane_.also_wake_for(has_ordered_);
}

LaneThread::~LaneThread() {
  if (!thread_.joinable()) return;
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  ::eventfd_write(has_ordered_.get(), 1);
  lock.unlock();
  thread_.join();
}

void LaneThread::start() {
  thread_ = start_thread("symfuse-lane", [this] { run(); });
}

void LaneThread::order(const Order& order) {
  const std::lock_guard lock(mutex_);
  push(orders_, order, has_ordered_);
}

void LaneThread::report(const Report& report) {
  const std::lock_guard lock(mutex_);
  has_reports_.store(true);
  push(reports_, report, has_reported_);
}

bool LaneThread::pass_on(Lane::Reports& reports) {
  if (!has_reports_.load()) return false;
  std::unique_lock lock(mutex_);
  has_reports_.store(false);
  take_all(reports_, passing_on_, has_reported_);
  lock.unlock();
  for (const auto& [watch, done, pe, is_tampered] : passing_on_)
    watch != nullptr ? reports.on_ended(*watch, done) : reports.on_closed(pe, is_tampered);
  return true;
}

void LaneThread::run() {
  for (std::vector<Order> taken;;) {
    std::unique_lock lock(mutex_);
    if (is_stopping_) return;
    take_all(orders_, taken, has_ordered_);
    lock.unlock();
    for (const auto& [pe, piece] : taken) piece ? lane_.add(pe, *piece) : lane_.close(pe);
    if (pollfd events{lane_.events(), POLLIN, 0}; !lane_.poll()) ::poll(&events, 1, -1);
  }
}

}  // namespace symfuse::detail
