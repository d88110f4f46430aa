#include <algorithm>

#include "collectives/mover.h"
#include "runtime/gpu/team_gpu.h"

namespace symfuse::detail {
namespace {

/// Long enough that a round's handshake is small beside its copies, even over NVLink.
constexpr int64_t kLongestChunk = 16 * kMiB;

/// The copy engines push each PE's pieces into its readers' workspaces, in double-buffered chunks. If data is only
/// moved and all inputs are symmetric, readers fetch it straight into place instead.
class GpuMover final : public Mover {
 public:
  GpuMover(Collective& call, Device device, Stream stream) : Mover(call, device), stream_(stream) {}

  void learn_offers() override;
  int64_t one_step_bytes() const override { return 512 * kKiB / call_.size(); }
  void copy(const Flow& flow, std::span<std::byte> output, PlaceOf place) override;
  void reduce(const Flow& flow, std::span<std::byte> out, DType type, ReduceOp op) override;
  bool crowds_the_root(int64_t /*bytes*/) const override { return false; }

 private:
  using Location = GpuHeap::Location;

  /// The stretch of every piece that starts at `offset`. What `rank` sent of it is at `lanes + rank * bytes`.
  struct Chunk {
    int64_t offset;
    int64_t bytes;
    const std::byte* lanes;
  };

  struct Buffers {
    GpuBuffer copy;
    std::vector<Location> inputs;
  };

  void offer_first(Signature& opening, const Offer& offer, bool separate) override;
  void offer_next(std::span<const std::byte> input) override;
  void announce(Signature& opening, bool overwritten);
  void push(GpuCall& gpu, const Flow& flow, FunctionRef<void(const Chunk&)> consume) const;

  Buffers& buffers_ = call_.state<Buffers>();
  const Stream stream_;
  std::span<const std::byte> input_;
  Location location_;
};

void GpuMover::offer_first(Signature& opening, const Offer& offer, bool separate) {
  const std::span input = offer.input;
  Gpu& gpu = GpuCall::prepare(call_, opening, device_, stream_);
  input_ = input;
  if (separate && !input.empty()) {
    std::byte* const copy =
        buffers_.copy.reserve(gpu, std::ssize(input), "a copy of an input that overlaps its output");
    gpu.copy(copy, input.data(), std::ssize(input), stream_);
    input_ = {copy, input.size()};
  }
  announce(opening, offer.fate == Fate::kOverwritten);
}

/// Peers may read the input, and write to the workspace, as soon as the exchange is over.
void GpuMover::announce(Signature& opening, bool overwritten) {
  if (call_.size() > 1) synchronize(device_, stream_);
  location_ = overwritten ? Location{} : TeamGpu::of(call_.group()).heap.locate(input_);
  opening.carry(std::as_bytes(std::span(&location_, 1)));
}

void GpuMover::learn_offers() {
  buffers_.inputs.resize(call_.size());
  for (int rank = 0; rank < call_.size(); ++rank) buffers_.inputs[rank] = call_.payload_as<Location>(rank);
}

void GpuMover::offer_next(std::span<const std::byte> input) {
  input_ = input;
  call_.open([&](Signature& opening) { announce(opening, false); });
  learn_offers();
}

void GpuMover::copy(const Flow& flow, std::span<std::byte> output, PlaceOf place) {
  std::byte* const out = output.data();
  const int me = call_.rank();
  const auto copy_own = [&](GpuCall& gpu, int64_t offset, int64_t bytes) {
    const Range own = flow.piece(me, me).part(offset, bytes);
    if (own.count > 0) gpu.copy(out + place(me) + offset, input_.data() + own.first, own.count);
  };
  GpuCall::run(call_, stream_, [&](GpuCall& gpu) {
    if (std::ranges::all_of(buffers_.inputs, &Location::found)) {
      const GpuHeap& heap = TeamGpu::of(call_.group()).heap;
      for (int step = 1; step < call_.size(); ++step) {
        const int source = (me + step) % call_.size();
        const Range piece = flow.piece(source, me);
        if (piece.count > 0)
          gpu.fetch(source, out + place(source), heap.address_of(buffers_.inputs[source]) + piece.first, piece.count);
      }
      return gpu.meet(Channel::kSent, [&] { copy_own(gpu, 0, flow.longest); });  // Until the peers have read ours.
    }
    push(gpu, flow, [&](const Chunk& chunk) {
      copy_own(gpu, chunk.offset, chunk.bytes);
      for (int source = 0; source < call_.size(); ++source) {
        const int64_t bytes = flow.piece(source, me).part(chunk.offset, chunk.bytes).count;
        if (source != me && bytes > 0)
          gpu.copy(out + place(source) + chunk.offset, chunk.lanes + source * chunk.bytes, bytes);
      }
    });
  });
}

void GpuMover::reduce(const Flow& flow, std::span<std::byte> out, DType type, ReduceOp op) {
  const int me = call_.rank();
  GpuCall::run(call_, stream_, [&](GpuCall& gpu) {
    push(gpu, flow, [&](const Chunk& chunk) {
      const Range own = flow.piece(me, me).part(chunk.offset, chunk.bytes);
      if (own.count == 0) return;
      gpu.queue(task::Reduce{out.data() + chunk.offset, chunk.lanes, chunk.bytes, input_.data() + own.first, me,
                             call_.size(), own.count / size_of(type), type, op});
    });
  });
}

void GpuMover::push(GpuCall& gpu, const Flow& flow, FunctionRef<void(const Chunk&)> consume) const {
  const int me = call_.rank();
  const int pes = call_.size();
  if (flow.longest == 0) return;
  if (pes == 1) return consume({0, flow.longest, nullptr});
  constexpr int64_t kStep = task::kAlignment;
  const int64_t all_lanes = kGpuPipeline.buffers() * pes;
  const int64_t room = call_.workspace_room(all_lanes * kStep) / all_lanes / kStep * kStep;
  const int64_t bytes = std::min({room, kLongestChunk, round_up(flow.longest, kStep)});
  const GpuAddress workspace = gpu.workspace(pes * bytes * kGpuPipeline.buffers_for(ceil_div(flow.longest, bytes)));
  const auto lanes = [&](int64_t offset) { return workspace + kGpuPipeline.buffer_of(offset / bytes) * pes * bytes; };
  const auto send = [&](int64_t offset) {
    for (int step = 1; step < pes; ++step) {
      const int reader = (me + step) % pes;
      const Range part = flow.piece(me, reader).part(offset, bytes);
      if (part.count > 0) gpu.send(reader, lanes(offset) + me * bytes, input_.data() + part.first, part.count);
    }
  };

  send(0);
  for (int64_t offset = 0; offset < flow.longest; offset += bytes) {
    gpu.meet(Channel::kSent);
    send(offset + bytes);  // The next chunk travels while this one is consumed.
    consume({offset, bytes, lanes(offset).local()});
  }
}

}  // namespace

void move_on_gpu(Collective& call, Device device, Stream stream, FunctionRef<void(Collective&, Mover&)> body) {
  GpuMover mover(call, device, stream);
  body(call, mover);
}

}  // namespace symfuse::detail
