// All-gather + matmul.

#include <algorithm>
#include <array>
#include <cstring>

#include "base/tensors.h"
#include "ops/matmul/product.h"
#include "runtime/pipeline.h"

namespace symfuse::detail {
namespace {

class GatherMatmul {
 public:
  GatherMatmul(Collective& call, const Operands& operands, const TensorView& gathered)
      : call_(call), operands_(operands), gathered_(gathered), product_(call, operands) {}

  void run() {
    const auto prepare = [&](Signature & /*signature*/) -> auto& { return product_.prepare(); };
    const int64_t most = open_gather(call_, operands_, gathered_, first_row_, prepare);
    if (most == 0) return;
    plan(most);
    mapped_ ? run_in_shared_memory() : run_over_network();
  }

 private:
  void plan(int64_t most) {
    stride_ = round_up(scale_offset() + 4, kCacheLine);
    const int64_t one_row_each = call_.size() * stride_;
    const int64_t buffers = pipeline_.buffers();
    height_ = std::min(call_.workspace_room(buffers * one_row_each) / buffers / one_row_each,
                       Product::most_rows(stride_) / call_.size());
    if (!mapped_)
      height_ = std::min(height_, std::max(ceil_div(kBlockRows, call_.size()), ceil_div(most, kRoundsToOverlap)));
    rounds_ = ceil_div(most, height_);
    height_ = ceil_div(most, rounds_);
    workspace_ = call_.workspace(height_ * one_row_each * pipeline_.buffers_for(rounds_));
  }

  void run_in_shared_memory() {
    const int me = call_.rank();
    // With few rows the time goes into reading B, so this PE's rows wait and share the others' pass over it.
    const int early = height_ >= kBlockRows / 2 ? 1 : 0;
    pipeline_.run(rounds_, [&](int64_t round) {
      const std::span rows = stage(round);
      for (int step = 1; step < call_.size(); ++step) {
        call_.job().copy_engine().put(call_.group().pes()[(me + step) % call_.size()], inbox(round, me), rows);
      }
      multiply(round, {0, early}, Peers::kWaiting);  // This PE's rows, while the copy engine moves them to the others.
      call_.job().copy_engine().drain();
      call_.signal_all(Channel::kSent);
      call_.await_all(Channel::kSent);
      multiply(round, {early, call_.size() - early}, Peers::kMayFinish);
    });
  }

  /// The next rows travel while these are multiplied.
  void run_over_network() {
    const auto send = [&](int64_t round) {
      const std::span rows = stage(round);
      call_.send_to_all(Channel::kSent, inbox(round, call_.rank()), [&](int /*rank*/) { return rows; });
    };
    pipeline_.run(rounds_, send, [&](int64_t round) {
      call_.await_all(Channel::kSent);
      multiply(round, {0, call_.size()}, Peers::kMayFinish);
    });
  }

  /// A row travels with its scale behind it.
  int64_t scale_offset() const { return round_up(product_.row_bytes(), 4); }

  /// In `out`.
  Range rows_from(int64_t round, int rank) const {
    return Range{first_row_[rank], first_row_[rank + 1] - first_row_[rank]}.part(round * height_, height_);
  }
  Address inbox(int64_t round, int rank) const {
    return workspace_ + (pipeline_.buffer_of(round) * call_.size() + rank) * height_ * stride_;
  }
  TensorView inbox_view(int64_t round, int rank) const {
    const DType type = operands_.a.dtype();
    return {inbox(round, rank).local(),
            type,
            {rows_from(round, rank).count, product_.depth()},
            {stride_ / size_of(type), 1}};
  }

  /// Copies this PE's rows to its own inbox.
  std::span<const std::byte> stage(int64_t round) {
    const int me = call_.rank();
    const Range rows{round * height_, rows_from(round, me).count};
    if (rows.count == 0) return {};
    const Traced traced(call_.tracer(), Activity::kTransfer, "stage");
    call_.job().pool().parallel_ranges(rows.count, 64 * kKiB / stride_, [&](Range part, std::byte* /*scratch*/) {
      copy_matrix(rows_of(inbox_view(round, me), part), rows_of(operands_.a, rows.part(part.first, part.count)));
      for (int64_t row = part.first; row < part.end(); ++row) {
        const float scale = product_.scale_of_row(rows.first + row);
        std::memcpy(inbox(round, me).local() + row * stride_ + scale_offset(), &scale, sizeof scale);
      }
    });
    return {inbox(round, me).local(), static_cast<std::size_t>(rows.count * stride_)};
  }

  /// Multiplies the rows of the ranks that are `steps` after this one.
  void multiply(int64_t round, Range steps, Peers peers) {
    std::vector<int64_t>& out_rows = call_.state<OutRows>().rows;
    out_rows.clear();
    for (int64_t step = steps.first; step < steps.end(); ++step) {
      const auto rank = static_cast<int>((call_.rank() + step) % call_.size());
      const Range rows = rows_from(round, rank);
      if (gathered_.rank() != 0) copy_matrix(rows_of(gathered_, rows), inbox_view(round, rank));
      for (int64_t row = 0; row < rows.count; ++row) {
        const std::byte* data = inbox(round, rank).local() + row * stride_;
        product_.add_row(data, load_float(data + scale_offset(), DType::kFloat32, 0));
        out_rows.push_back(rows.first + row);
      }
    }
    product_.multiply({0, product_.columns()}, peers, [&](int64_t index, Range columns, float* values) {
      auto* const bytes = reinterpret_cast<std::byte*>(values);
      product_.store(out_rows[index], columns, std::array<const std::byte*, 1>{bytes}, bytes);
    });
  }

  struct OutRows {
    std::vector<int64_t> rows;
  };

  Collective& call_;
  const Operands& operands_;
  const TensorView& gathered_;
  Product product_;
  const bool mapped_ = call_.group().is_mapped();
  const Pipeline pipeline_{.lag = mapped_ ? 0 : 1};
  FirstRows first_row_;
  int64_t stride_ = 0;
  int64_t height_ = 0;
  int64_t rounds_ = 0;
  Address workspace_;
};

}  // namespace

void gather_matmul(Collective& call, const Operands& operands, const TensorView& gathered) {
  GatherMatmul(call, operands, gathered).run();
}

}  // namespace symfuse::detail
