#include "runtime/gpu/team_gpu.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/errors.h"

namespace symfuse::detail {

Gpu& TeamGpu::join(Collective& call, Signature& signature, Device device) {
  require(call.group().on_one_host(), "the team spans several hosts, and calls on GPUs need all its PEs on one");
  signature.add("device", "cuda");
  return JobGpu::bind(call.job(), device).gpu();
}

void TeamGpu::close(Collective& call) {
  if (JobGpu::of(call.job()) == nullptr) return;  // Then no PE has a segment, since all make them together.
  TeamGpu& team = of(call.group());
  std::vector<GpuSegment*> segments = team.heap.segments();
  if (team.workspace) segments.push_back(team.workspace.get());
  GpuSegment::unshare(call, segments);
  team.workspace.reset();
}

Gpu& GpuCall::prepare(Collective& call, Signature& signature, Device device, Stream stream) {
  Gpu& gpu = TeamGpu::join(call, signature, device);
  require(!gpu.is_capturing(stream), "the stream is capturing a CUDA graph, which cannot hold a collective call");
  auto& queues = call.state<std::optional<Queues>>();
  if (!queues) queues.emplace(gpu);
  // A lone PE need only keep this call's stream from overtaking the last one's, whose buffers it reuses.
  call.size() > 1 ? gpu.wait(queues->last_call) : gpu.follow(queues->last_call, stream);
  return gpu;
}

GpuCall::GpuCall(Collective& call, Stream stream)
    : call_(call),
      gpu_(JobGpu::of(call.job())->gpu()),
      queues_(*call.state<std::optional<Queues>>()),
      stream_(stream) {}

void GpuCall::run(Collective& call, Stream stream, FunctionRef<void(GpuCall&)> body) {
  GpuCall self(call, stream);
  try {
    body(self);
  } catch (...) {
    self.gpu_.wait(stream);  // The caller's buffers may not outlive the exception.
    self.queues_.copies.finish();
    throw;
  }
  self.gpu_.record(self.queues_.last_call, stream);
}

void GpuCall::copy(void* dest, const void* source, int64_t bytes) const {
  if (bytes > 0 && dest != source) gpu_.copy(dest, source, bytes, stream_);
}

const std::byte* GpuCall::upload_bytes(std::span<const std::byte> bytes) {
  if (bytes.empty()) return nullptr;
  Table& table = queues_.tables[queues_.next_table];
  queues_.next_table = (queues_.next_table + 1) % kTables;
  if (!table.copied) table.copied = gpu_.make_event();
  gpu_.wait(table.copied);
  std::memcpy(table.pinned.reserve(gpu_, std::ssize(bytes), "a table of rows"), bytes.data(), bytes.size());
  copy(table.device.reserve(gpu_, std::ssize(bytes), "a table of rows"), table.pinned.data(), std::ssize(bytes));
  gpu_.record(table.copied, stream_);
  return table.device.data();
}

std::byte* GpuCall::gemm_workspace() const {
  return queues_.gemm_workspace.reserve(gpu_, task::Gemm::kWorkspaceBytes, "cuBLASLt's workspace");
}

GpuAddress GpuCall::workspace(int64_t bytes) {
  std::unique_ptr<GpuSegment>& segment = TeamGpu::of(call_.group()).workspace;
  if (!segment || segment->size() < bytes) {
    if (segment) GpuSegment::unshare(call_, std::array{segment.get()});
    segment.reset();
    const auto doubled = static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(bytes)));
    segment = GpuSegment::make(call_, std::min(doubled, call_.group().workspace_limit()), "the team's workspace");
  }
  return {segment.get(), 0};
}

void GpuCall::send(int rank, GpuAddress dest, const std::byte* source, int64_t bytes) {
  if (bytes > 0) queues_.copies.start(dest.on(call_.group().pes()[rank]), source, bytes, stream_);
}

void GpuCall::fetch(int rank, std::byte* dest, GpuAddress source, int64_t bytes) {
  if (bytes > 0) queues_.copies.start(dest, source.on(call_.group().pes()[rank]), bytes, stream_);
}

void GpuCall::meet(Channel channel, FunctionRef<void()> meanwhile) {
  if (call_.size() == 1) return meanwhile();  // The stream orders all that a lone PE does.
  gpu_.record(queues_.mark, stream_);
  meanwhile();
  {
    const Traced traced(call_.tracer(), Activity::kWait, "wait for the GPU");
    gpu_.wait(queues_.mark);
    queues_.copies.finish();
  }
  call_.signal_all(channel);
  call_.await_all(channel);
}

}  // namespace symfuse::detail
