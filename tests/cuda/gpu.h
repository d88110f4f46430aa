#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include <symfuse/symfuse.h>

#include "support/jobs.h"
#include "support/values.h"

namespace symfuse::test {

/// Whether these are the emulator's GPUs. It starts CUDA.
bool is_emulated();

/// A GPU and a stream on it, as a program would have. Nothing here waits unless it says so.
class Card {
 public:
  /// PEs take the GPUs in turn.
  explicit Card(int pe = 0);
  explicit Card(const Team& team) : Card(team.job_pe(team.pe())) {}
  /// It waits.
  ~Card();
  Card(const Card&) = delete;
  Card& operator=(const Card&) = delete;

  Device device() const { return device_; }
  Stream stream() const { return stream_; }

  /// It lives as long as the card.
  std::byte* allocate(int64_t bytes);
  void copy(void* dest, const void* source, int64_t bytes) const;
  void wait() const { synchronize(device_, stream_); }

  /// Of a contiguous array, which must stay as it is until the stream has been waited for.
  TensorView upload(const ConstTensorView& host);
  /// It waits.
  Values download(const ConstTensorView& view) const;

  /// Runs `body` while the stream captures a graph.
  void capture(const std::function<void()>& body) const;

 private:
  Device device_;
  CUstream_st* stream_ = nullptr;
  std::vector<GpuMemory> memory_;
};

/// While it is set, operators that are called on host arrays run on a GPU instead.
extern bool mirroring;

/// How many calls have gone to a GPU that way, on any PE.
std::atomic<int>& mirrored_calls();

}  // namespace symfuse::test
