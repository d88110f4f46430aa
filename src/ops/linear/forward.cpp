// A call of one or more `Linear`s.

#include <algorithm>
#include <array>

#include "kernels/cpu/gemm.h"
#include "ops/linear/layer.h"
#include "ops/slicing/slices.h"

namespace symfuse::detail {
namespace {

/// Bounds the list of a round's rows.
constexpr int64_t kMostRowsInARound = int64_t{1} << 18;

class LinearForward {
 public:
  struct Buffers {
    Batches batches;
    std::vector<const std::byte*> rows;
  };

  LinearForward(Collective& call, Buffers& buffers, std::span<const LinearPart> parts, const ConstTensorView& x)
      : call_(call), batches_(buffers.batches), rows_(buffers.rows), parts_(parts), x_(x) {
    offsets_[0] = 0;
    for (std::size_t i = 0; i < parts.size(); ++i)
      offsets_[i + 1] = offsets_[i] + slice_bytes(parts[i].layer->outputs, call.size(), out_type_);
    row_bytes_ = {round_up(encoder_.bytes(), kCacheLine), offsets_[parts.size()]};
  }

  void run() {
    plan();
    if (call_.size() == 1) return run_alone();
    SliceExchange exchange(call_, batches_, row_bytes_, pipeline_, call_.workspace(workspace_bytes()));
    const auto offer = [&](int64_t round) {
      if (batches_.are_same()) return;
      exchange.offer_tokens(round,
                            [&](int64_t token, std::byte* place) { encoder_.encode_into(row_of(x_, token), place); });
    };
    const auto compute = [&](int64_t round) {
      batches_.are_same() ? list_own_rows(round) : exchange.await_tokens(round, rows_);
      const Lanes lanes = exchange.outputs(round);
      multiply([&](int rank) { return batches_.of_rank(rank).tokens > 0 || exchange.awaits(rank); },
               [&](int64_t part, int64_t row) { return lanes.own_row(row) + offsets_[part]; });
      exchange.offer_outputs(round);
    };
    const auto join = [&](int64_t round) {
      exchange.await_outputs();
      for (std::size_t i = 0; i < parts_.size(); ++i) exchange.join_outputs(round, *parts_[i].out, offsets_[i]);
    };
    pipeline_.run(batches_.rounds(), offer, compute, join);
  }

 private:
  /// A token that travels is quantized by the PE that brings it, and not by each that reads it.
  Encoding travel_encoding() const {
    const auto takes_blocks = [](const LinearPart& part) {
      return part.layer->weights.early_encoding() == Encoding::kInt8Blocks;
    };
    const bool quantizes = SliceExchange::pools_tokens(batches_) && std::ranges::all_of(parts_, takes_blocks);
    return quantizes ? Encoding::kInt8Blocks : Encoding::kFloats;
  }

  int64_t workspace_bytes() const { return SliceExchange::bytes_for(batches_, row_bytes_, pipeline_); }

  /// Over a network, rows travel while others are computed, if there are enough for several whole blocks.
  void plan() {
    const int64_t tokens = batches_.of_group(0).tokens;
    const int64_t overlapped = call_.group().is_mapped() ? 1 : std::min(tokens / kBlockRows, kRoundsToOverlap);
    pipeline_ = overlapped > 1 ? Pipeline{.lag = 1} : Pipeline{.answered = !batches_.are_same()};
    const auto fits = [&] { return workspace_bytes() <= call_.group().workspace_limit(); };
    if (!batches_.cut_to_fit(std::max(overlapped, ceil_div(tokens, kMostRowsInARound)), fits))
      call_.workspace_room(workspace_bytes());
  }

  void run_alone() {
    for (int64_t round = 0; round < batches_.rounds(); ++round) {
      const int64_t first = batches_.tokens(0, round).first;
      list_own_rows(round);
      multiply([](int /*rank*/) { return false; },
               [&](int64_t part, int64_t row) { return row_of(*parts_[part].out, first + row); });
    }
  }

  void list_own_rows(int64_t round) {
    const Range own = batches_.tokens(call_.rank(), round);
    rows_.resize(own.count);
    for (int64_t i = 0; i < own.count; ++i) rows_[i] = row_of(x_, own.first + i);
  }

  /// Each block of rows meets all layers in turn, so they share its packing.
  void multiply(FunctionRef<bool(int rank)> is_needed, FunctionRef<std::byte*(int64_t part, int64_t row)> place) const {
    const int64_t layers = std::ssize(parts_);
    const int64_t blocks = ceil_div(std::ssize(rows_), kBlockRows);
    const auto narrow = kernels_for(call_.job().kernels(), out_type_).narrow;
    const auto block = [&](int64_t index) {
      return Block{even_part(std::ssize(rows_), blocks, index / layers), {&parts_[index % layers].layer->weights, 1}};
    };
    const auto poll = [&] { call_.check_peers(is_needed); };
    const auto finish = [&](const RowPiece& piece) {
      narrow(place(piece.block % layers, piece.row) + piece.columns.first * size_of(out_type_), piece.values[0],
             piece.columns.count);
    };
    call_.job().multiplier().run({"gemm", {rows_, encoder_.type()}, blocks * layers, block, poll, finish},
                                 call_.tracer());
  }

  Collective& call_;
  Batches& batches_;
  std::vector<const std::byte*>& rows_;
  const std::span<const LinearPart> parts_;
  const ConstTensorView& x_;
  const DType out_type_ = parts_[0].out->dtype();
  const RowEncoder encoder_{call_.job().kernels(), travel_encoding(), x_.dtype(), x_.size(1)};
  /// A row of outputs has this PE's slice of each layer, one after the other.
  std::array<int64_t, kMostLinearsTogether + 1> offsets_;
  SliceExchange::RowBytes row_bytes_{};
  Pipeline pipeline_;
};

}  // namespace

void run_linear(Collective& call, std::span<const LinearPart> parts, const ConstTensorView& x, bool same_tokens) {
  auto& buffers = call.state<LinearForward::Buffers>();
  buffers.batches.learn(call, call.size(), same_tokens);
  if (buffers.batches.largest().tokens > 0) LinearForward(call, buffers, parts, x).run();
}

}  // namespace symfuse::detail
