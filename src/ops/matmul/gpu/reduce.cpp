// Matmul + reduce-scatter and matmul + all-reduce on GPUs.

#include <algorithm>

#include "ops/matmul/gpu/product.h"

namespace symfuse::detail {
namespace {

struct Outbox {
  GpuBuffer partials;
};

/// A round covers `height_` of each owner's rows and `width_` columns. Its buffer has a tile of that size from each
/// source, in fp32, and for an all-reduce then one from each owner, in the type of out.
class GpuMatmulReduce {
 public:
  GpuMatmulReduce(GpuCall& gpu, GpuProduct& product, const Operands& operands, bool to_all)
      : gpu_(gpu),
        product_(product),
        a_(product.own_rows()),
        out_(matrix_of(operands.out)),
        pes_(gpu.call().size()),
        me_(gpu.call().rank()),
        to_all_(to_all) {}

  void run() {
    const Range all_columns{0, product_.columns()};
    if (pes_ == 1) return product_.multiply(out_, a_, all_columns);
    const GpuAddress workspace = plan();
    int64_t round = 0;
    for (first_row_ = 0; first_row_ < most_owned(); first_row_ += height_) {
      for (int64_t column = 0; column < all_columns.count; column += width_) {
        columns_ = all_columns.part(column, width_);
        buffer_ = workspace + kGpuPipeline.buffer_of(round++) * buffer_bytes();
        exchange_products();
        reduce_own_rows();
        if (to_all_) share_rows();
      }
    }
  }

 private:
  int64_t most_owned() const { return owned_rows(a_.count, pes_, 0).count; }
  Range rows_of(int owner) const { return owned_rows(a_.count, pes_, owner).part(first_row_, height_); }
  int64_t element_bytes() const { return pes_ * (4 + (to_all_ ? size_of(out_.type) : 0)); }
  int64_t tile() const { return height_ * width_; }
  int64_t buffer_bytes() const { return tile() * element_bytes(); }

  GpuAddress partial(int source) const { return buffer_ + source * tile() * 4; }
  GpuAddress result(int owner) const { return partial(pes_) + owner * tile() * size_of(out_.type); }
  task::Output floats(std::byte* data) const { return {data, DType::kFloat32, width_}; }

  /// Tiles as large as the workspace allows: of whole rows, unless that would leave few of them.
  GpuAddress plan() {
    constexpr int64_t kStep = GpuProduct::kColumnStep;
    const int64_t in_all_buffers = kGpuPipeline.buffers() * element_bytes();
    const int64_t elements = gpu_.call().workspace_room(in_all_buffers * kStep) / in_all_buffers;
    const int64_t widest = elements / std::min(most_owned(), 2 * GpuProduct::kFewRows) / kStep * kStep;
    width_ = std::clamp(widest, kStep, round_up(product_.columns(), kStep));
    height_ = ceil_div(most_owned(), ceil_div(most_owned(), elements / width_));
    outbox_ = gpu_.call().state<Outbox>().partials.reserve(gpu_.gpu(), pes_ * tile() * 4, "partial products");
    const int64_t rounds = ceil_div(most_owned(), height_) * ceil_div(product_.columns(), width_);
    return gpu_.workspace(buffer_bytes() * kGpuPipeline.buffers_for(rounds));
  }

  /// Each owner's tile travels while the next is computed, and the last while this PE's own is.
  void exchange_products() {
    const auto tile_for = [&](int owner) { return outbox_ + owner * tile() * 4; };
    const auto bytes_for = [&](int owner) { return rows_of(owner).count * width_ * 4; };
    const bool one_pass = height_ == most_owned() && height_ < GpuProduct::kFewRows;
    if (one_pass) product_.multiply(floats(outbox_), a_, columns_);
    for (int step = 1; step < pes_; ++step) {
      const int owner = (me_ + step) % pes_;
      if (!one_pass) product_.multiply(floats(tile_for(owner)), a_.part(rows_of(owner)), columns_);
      gpu_.send(owner, partial(me_), tile_for(owner), bytes_for(owner));
    }
    gpu_.meet(Channel::kSent, [&] {
      if (one_pass) return gpu_.copy(partial(me_).local(), tile_for(me_), bytes_for(me_));
      product_.multiply(floats(partial(me_).local()), a_.part(rows_of(me_)), columns_);
    });
  }

  void reduce_own_rows() const {
    const task::Output dest =
        to_all_ ? task::Output{result(me_).local(), out_.type, width_} : from(out_, first_row_, columns_.first);
    gpu_.queue(task::FinishProduct{dest, readable(floats(partial(0).local())), rows_of(me_).count, columns_.count, pes_,
                                   tile()});
  }

  void share_rows() const {
    for (int step = 1; step < pes_; ++step)
      gpu_.send((me_ + step) % pes_, result(me_), result(me_).local(),
                rows_of(me_).count * width_ * size_of(out_.type));
    gpu_.meet(Channel::kReturned);
    for (int owner = 0; owner < pes_; ++owner) {
      const Range rows = rows_of(owner);
      gpu_.queue(task::CopyMatrix{from(out_, rows.first, columns_.first),
                                  {result(owner).local(), out_.type, width_},
                                  rows.count,
                                  columns_.count});
    }
  }

  GpuCall& gpu_;
  GpuProduct& product_;
  const GpuRows a_;
  const task::Output out_;
  const int pes_;
  const int me_;
  const bool to_all_;
  int64_t height_ = 0;
  int64_t width_ = 0;
  std::byte* outbox_ = nullptr;

  // The round under way.
  int64_t first_row_ = 0;
  Range columns_;
  GpuAddress buffer_;
};

}  // namespace

void matmul_reduce_on_gpu(Collective& call, const Operands& operands, bool to_all) {
  GpuProduct product(call, operands);
  open_reduce(
      call, operands, to_all, [&](Signature & signature) -> auto& { return product.prepare(signature); });
  if (operands.a.size(0) == 0 || product.columns() == 0) return;
  GpuCall::run(call, operands.stream, [&](GpuCall& gpu) {
    product.start(gpu);
    GpuMatmulReduce(gpu, product, operands, to_all).run();
  });
}

}  // namespace symfuse::detail
