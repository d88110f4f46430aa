#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <optional>

#include "runtime/collective.h"
#include "runtime/gpu/devices.h"
#include "runtime/gpu/job_gpu.h"
#include "runtime/pipeline.h"

namespace symfuse::detail {

/// A team's symmetric memory on its GPUs.
struct TeamGpu {
  /// Inside `open`, for a call on a GPU. Chooses this PE's, or checks that `device` is the one.
  static Gpu& join(Collective& call, Signature& signature, Device device);

  static TeamGpu& of(Group& group) { return group.extension<TeamGpu>(); }

  /// Collective, at the team's end. Frees the workspace, and leaves arrays readable by their own PE.
  static void close(Collective& call);

  GpuHeap heap;
  std::unique_ptr<GpuSegment> workspace;
};

/// Queued work runs beside the host, so rounds overlap without a lag. A PE fills the buffer of round r + 1 only after
/// the PEs have met in round r, and so have finished r - 1.
inline constexpr Pipeline kGpuPipeline{};

/// The GPU's half of a collective call.
///
/// No GPU ever waits for another process. A PE queues its kernels and copies, its host waits for them, and only then
/// does it signal, through the same mailbox as on CPUs. So all queued work ends whatever the peers do, PEs can share a
/// card, and a lost PE is noticed by a host that can throw.
class GpuCall {
 public:
  /// Inside `open`. A peer may write to this PE's workspace once the call is open, so this waits for the last one.
  static Gpu& prepare(Collective& call, Signature& signature, Device device, Stream stream);

  /// After `open`. If `body` throws, what it has queued ends first.
  static void run(Collective& call, Stream stream, FunctionRef<void(GpuCall&)> body);

  Collective& call() const { return call_; }
  Gpu& gpu() const { return gpu_; }

  void queue(const task::Any& task) const { gpu_.run(task, stream_); }
  /// Between this PE's own memory, on the caller's stream.
  void copy(void* dest, const void* source, int64_t bytes) const;

  /// A copy of `table` for the tasks that are queued before `kTables` more uploads.
  template <class T>
  const T* upload(std::span<const T> table) {
    return reinterpret_cast<const T*>(upload_bytes(std::as_bytes(table)));
  }

  std::byte* gemm_workspace() const;

  /// About the most that an operator's private intermediates take at a time. It follows the team's workspace.
  int64_t scratch_limit() const { return 2 * std::min(call_.group().workspace_limit(), int64_t{1} << 40); }

  /// Collective. The team's symmetric workspace, grown to at least `bytes`.
  GpuAddress workspace(int64_t bytes);

  /// Start a copy to or from `rank` behind the work that is queued. Later work runs beside it, and `meet` ends it.
  void send(int rank, GpuAddress dest, const std::byte* source, int64_t bytes);
  void fetch(int rank, std::byte* dest, GpuAddress source, int64_t bytes);

  /// Collective. Returns when all that every PE has queued is complete. `meanwhile` queues work that does not count,
  /// and keeps the GPU busy.
  void meet(
      Channel channel, FunctionRef<void()> meanwhile = [] {});

 private:
  static constexpr int kTables = 8;

  struct Table {
    GpuBuffer pinned{GpuBuffer::Kind::kPinned};
    GpuBuffer device;
    GpuEvent copied;
  };

  struct Queues {
    CopyStream copies;
    GpuEvent mark;
    GpuEvent last_call;
    GpuBuffer gemm_workspace{};
    std::array<Table, kTables> tables{};
    int next_table = 0;

    explicit Queues(Gpu& gpu) : copies(gpu), mark(gpu.make_event()), last_call(gpu.make_event()) {}
  };

  GpuCall(Collective& call, Stream stream);

  const std::byte* upload_bytes(std::span<const std::byte> bytes);

  Collective& call_;
  Gpu& gpu_;
  Queues& queues_;
  const Stream stream_;
};

}  // namespace symfuse::detail
