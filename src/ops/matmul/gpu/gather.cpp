// All-gather + matmul on GPUs.

#include <algorithm>

#include "ops/matmul/gpu/product.h"

namespace symfuse::detail {
namespace {

/// A round's buffer has `height_` rows from each PE. A row is padded to the GEMM's depth, and has its scale behind it.
class GpuGatherMatmul {
 public:
  GpuGatherMatmul(GpuCall& gpu, GpuProduct& product, const TensorView& out, const TensorView& gathered,
                  const FirstRows& first_row)
      : gpu_(gpu),
        product_(product),
        a_(product.own_rows()),
        out_(matrix_of(out)),
        gathered_(matrix_of(gathered)),
        first_row_(first_row),
        pes_(gpu.call().size()),
        me_(gpu.call().rank()),
        scale_offset_(product.depth() * size_of(a_.values.type)),
        stride_(round_up(scale_offset_ + (is_int8() ? 4 : 0), kCacheLine)) {}

  void run(int64_t most_rows) {
    if (pes_ == 1) return multiply(a_, 0);
    const int64_t one_row_each = kGpuPipeline.buffers() * pes_ * stride_;
    const int64_t rounds = ceil_div(most_rows, gpu_.call().workspace_room(one_row_each) / one_row_each);
    height_ = ceil_div(most_rows, rounds);
    workspace_ = gpu_.workspace(kGpuPipeline.buffers_for(rounds) * pes_ * height_ * stride_);
    const bool one_pass = height_ < GpuProduct::kFewRows && first_row_[pes_] == pes_ * height_ && rounds == 1;
    for (round_ = 0; round_ < rounds; ++round_) {
      start_sending();
      if (one_pass) {
        gpu_.meet(Channel::kSent);
        return multiply(arrived(0, first_row_[pes_]), 0);
      }
      gpu_.meet(Channel::kSent, [&] { multiply_rows_from(me_); });  // While the copy engines move them to the others.
      for (int step = 1; step < pes_; ++step) multiply_rows_from((me_ + step) % pes_);
    }
  }

 private:
  bool is_int8() const { return a_.values.type == DType::kInt8; }

  /// In `out`.
  Range rows_from(int rank) const {
    return Range{first_row_[rank], first_row_[rank + 1] - first_row_[rank]}.part(round_ * height_, height_);
  }
  GpuAddress inbox(int rank) const {
    return workspace_ + (kGpuPipeline.buffer_of(round_) * pes_ + rank) * height_ * stride_;
  }
  task::Output values(int rank) const {
    return {inbox(rank).local(), a_.values.type, stride_ / size_of(a_.values.type)};
  }
  task::Output scales(int rank) const { return {inbox(rank).local() + scale_offset_, DType::kFloat32, 0, stride_ / 4}; }
  GpuRows arrived(int rank, int64_t count) const {
    return {readable(values(rank)), count, product_.depth(), is_int8() ? readable(scales(rank)) : task::Input{}};
  }

  void start_sending() const {
    const GpuRows mine = a_.part(Range{0, a_.count}.part(round_ * height_, height_));
    gpu_.queue(task::CopyMatrix{values(me_), mine.values, mine.count, mine.depth, mine.count, product_.depth()});
    if (is_int8()) gpu_.queue(task::CopyMatrix{scales(me_), mine.scales, 1, mine.count});
    for (int step = 1; step < pes_; ++step)
      gpu_.send((me_ + step) % pes_, inbox(me_), inbox(me_).local(), mine.count * stride_);
  }

  void multiply_rows_from(int rank) const { multiply(arrived(rank, rows_from(rank).count), rows_from(rank).first); }

  void multiply(const GpuRows& rows, int64_t first_row) const {
    product_.multiply(from(out_, first_row, 0), rows, {0, product_.columns()});
    if (gathered_.data != nullptr)
      gpu_.queue(task::CopyMatrix{from(gathered_, first_row, 0), rows.values, rows.count, a_.depth});
  }

  GpuCall& gpu_;
  GpuProduct& product_;
  const GpuRows a_;
  const task::Output out_;
  const task::Output gathered_;
  const FirstRows& first_row_;
  const int pes_;
  const int me_;
  const int64_t scale_offset_;
  const int64_t stride_;
  int64_t height_ = 0;
  int64_t round_ = 0;
  GpuAddress workspace_;
};

}  // namespace

void gather_matmul_on_gpu(Collective& call, const Operands& operands, const TensorView& gathered) {
  GpuProduct product(call, operands);
  FirstRows first_row;
  const auto prepare = [&](Signature & signature) -> auto& { return product.prepare(signature); };
  const int64_t most_rows = open_gather(call, operands, gathered, first_row, prepare);
  if (most_rows == 0) return;
  GpuCall::run(call, operands.stream, [&](GpuCall& gpu) {
    product.start(gpu);
    GpuGatherMatmul(gpu, product, operands.out, gathered.rank() == 0 ? TensorView() : gathered, first_row)
        .run(most_rows);
  });
}

}  // namespace symfuse::detail
