#include "runtime/copy_engine.h"

#include <algorithm>
#include <utility>

#include "base/copy.h"
#include "base/thread_pool.h"

namespace symfuse::detail {
namespace {

/// Below this, copying takes less time than waking the thread.
constexpr int64_t kSmallestQueued = 64 * kKiB;

/// What a thread takes at a time, so that `drain` can share a large transfer with the engine.
constexpr int64_t kChunk = kStreamingBytes;

}  // namespace

CopyEngine::CopyEngine(Transport& transport, Trace* trace, std::function<void()> on_start)
    : transport_(transport), trace_(trace), on_start_(std::move(on_start)) {}

CopyEngine::~CopyEngine() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  queued_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void CopyEngine::put(int pe, Address dest, std::span<const std::byte> source) {
  if (!transport_.start_put(pe, dest, source)) submit({pe, dest, source.data(), nullptr, std::ssize(source)});
}

void CopyEngine::get(int pe, std::span<std::byte> dest, Address source) {
  if (!transport_.start_get(pe, dest, source)) submit({pe, source, nullptr, dest.data(), std::ssize(dest)});
}

void CopyEngine::submit(const Transfer& transfer) {
  if (transfer.bytes < kSmallestQueued) return execute(transfer);
  {
    const std::lock_guard lock(mutex_);
    if (!thread_.joinable()) thread_ = start_thread("symfuse-copy", [this] { run(); });
    queue_.push_back(transfer);
    submitted_ += transfer.bytes;
    unfinished_ += transfer.bytes;
  }
  queued_.notify_one();
}

void CopyEngine::execute(const Transfer& transfer) {
  const Traced traced({trace_}, Activity::kTransfer, transfer.source != nullptr ? "put_async" : "get_async");
  const auto bytes = static_cast<std::size_t>(transfer.bytes);
  if (transfer.source != nullptr) {
    transport_.put(transfer.pe, transfer.remote, {transfer.source, bytes});
  } else {
    transport_.get(transfer.pe, {transfer.dest, bytes}, transfer.remote);
  }
}

void CopyEngine::copy_chunk(std::unique_lock<std::mutex>& lock) {
  Transfer& rest = queue_[head_];
  Transfer chunk = rest;
  chunk.bytes = std::min(rest.bytes, kChunk);
  rest.remote.offset += chunk.bytes;
  rest.source != nullptr ? void(rest.source += chunk.bytes) : void(rest.dest += chunk.bytes);
  rest.bytes -= chunk.bytes;
  if (rest.bytes == 0 && 2 * ++head_ >= queue_.size()) {
    queue_.erase(queue_.begin(), queue_.begin() + static_cast<std::ptrdiff_t>(std::exchange(head_, 0)));
  }
  const int64_t first = std::exchange(taken_, taken_ + chunk.bytes);
  in_flight_.push_back(first);

  lock.unlock();
  execute(chunk);
  lock.lock();

  std::erase(in_flight_, first);
  unfinished_ -= chunk.bytes;
  finished_.notify_all();
}

void CopyEngine::help_and_wait() {
  std::unique_lock lock(mutex_);
  const int64_t end = submitted_;
  while (taken_ < end) copy_chunk(lock);
  finished_.wait(lock, [&] { return in_flight_.empty() || in_flight_.front() >= end; });
}

void CopyEngine::run() {
  on_start_();
  std::unique_lock lock(mutex_);
  for (;;) {
    queued_.wait(lock, [&] { return taken_ < submitted_ || stopping_; });
    if (taken_ == submitted_) return;
    copy_chunk(lock);
  }
}

}  // namespace symfuse::detail
