// Matmul + reduce-scatter, and matmul + all-reduce, which goes on to share the reduced rows.

#include <algorithm>
#include <array>
#include <cstring>

#include "base/errors.h"
#include "base/handover.h"
#include "base/tensors.h"
#include "ops/matmul/product.h"
#include "runtime/pipeline.h"

namespace symfuse::detail {
namespace {

/// What a round covers: these of each owner's rows, counted from its first, and these columns.
struct Slab {
  Range rows;
  Range columns;
  /// A lane for each source's terms, in fp32. Over a network, then one for each owner, where this PE's terms wait to be
  /// sent. For an all-reduce, then one for each owner's sums, in the type of out.
  Address buffer;

  int64_t stride() const { return round_up(columns.count, 16); }
  int64_t index(int64_t row, int64_t column) const { return row * stride() + column - columns.first; }
};

class MatmulReduce {
 public:
  MatmulReduce(Collective& call, const Operands& operands, bool to_all)
      : call_(call), operands_(operands), product_(call, operands), to_all_(to_all) {}

  void run() {
    open();
    if (owned(0).count == 0 || product_.columns() == 0) return;
    if (call_.size() == 1) return multiply_alone();
    plan();
    const auto send = [&](int64_t round) { send_products(slab(round)); };
    const auto reduce = [&](int64_t round) { reduce_own_rows(slab(round)); };
    const auto collect = [&](int64_t round) { to_all_ ? collect_rows(slab(round)) : void(); };
    pipeline_.run(rounds_, send, reduce, collect);
  }

 private:
  Range owned(int rank) const { return owned_rows(operands_.a.size(0), call_.size(), rank); }
  Range rows_in(const Slab& slab, int owner) const { return owned(owner).part(slab.rows.first, slab.rows.count); }
  int64_t out_size() const { return size_of(operands_.out.dtype()); }

  /// With few rows the time goes into reading B, so this PE's rows share the others' pass over it. With many, they get
  /// a pass of their own, during which the others' travel and after which they are reduced while still in the cache.
  bool own_pass() const { return height_ >= kBlockRows / 2; }

  int64_t float_lanes() const { return int64_t{call_.size()} * (mapped_ ? 1 : 2); }
  Address terms_of(const Slab& slab, int source) const { return slab.buffer + source * height_ * width_ * 4; }
  Address sums_of(const Slab& slab, int owner) const {
    return slab.buffer + (float_lanes() * 4 + owner * out_size()) * height_ * width_;
  }

  Slab slab(int64_t round) const {
    const int64_t across = ceil_div(product_.columns(), width_);
    return {{round / across * height_, height_},
            Range{0, product_.columns()}.part(round % across * width_, width_),
            workspace_ + pipeline_.buffer_of(round) * buffer_bytes_};
  }

  void open() {
    const auto prepare = [&](Signature & /*signature*/) -> auto& { return product_.prepare(); };
    const int64_t row_bytes = open_reduce(call_, operands_, to_all_, prepare);
    height_ = Product::most_rows(row_bytes) / call_.size();
  }

  /// Makes the slabs as large as the workspace allows: whole rows if a block of them fits.
  void plan() {
    const int64_t element_bytes = float_lanes() * 4 + (to_all_ ? call_.size() * out_size() : 0);
    const int64_t buffers = pipeline_.buffers();
    const int64_t elements = call_.workspace_room(buffers * element_bytes * kColumnStep) / buffers / element_bytes;
    const int64_t most_owned = owned(0).count;
    const int64_t widest = elements / std::min(most_owned, kBlockRows) / kColumnStep * kColumnStep;
    width_ = std::clamp(widest, kColumnStep, round_up(product_.columns(), kColumnStep));
    if (!mapped_) shrink_to_overlap();
    height_ = ceil_div(most_owned, ceil_div(most_owned, std::min(height_, elements / width_)));
    buffer_bytes_ = height_ * width_ * element_bytes;
    rounds_ = ceil_div(most_owned, height_) * ceil_div(product_.columns(), width_);
    workspace_ = call_.workspace(buffer_bytes_ * pipeline_.buffers_for(rounds_));
  }

  /// Aims at `kRoundsToOverlap`, with no slab so small that the GEMM or the network would slow down.
  void shrink_to_overlap() {
    constexpr int64_t kNarrowest = 512;
    constexpr int64_t kFewestElements = 16384;
    const int64_t most_owned = owned(0).count;
    height_ = std::min({height_, most_owned, std::max(kBlockRows, ceil_div(most_owned, kRoundsToOverlap))});
    const int64_t narrowest = std::max(kNarrowest, kFewestElements / height_);
    const int64_t across = std::clamp<int64_t>(product_.columns() / narrowest, 1,
                                               ceil_div(kRoundsToOverlap, ceil_div(most_owned, height_)));
    width_ = std::min(width_, round_up(ceil_div(product_.columns(), across), kColumnStep));
  }

  void multiply_alone() {
    for (int64_t first = 0; first < operands_.a.size(0); first += height_) {
      product_.add_rows(owned(0).part(first, height_));
      product_.multiply({0, product_.columns()}, Peers::kMayFinish, [&](int64_t row, Range columns, float* values) {
        auto* const bytes = reinterpret_cast<std::byte*>(values);
        product_.store(first + row, columns, std::array<const std::byte*, 1>{bytes}, bytes);
      });
    }
  }

  /// Each tile goes straight to a mapped owner as soon as it is finished. Any other gets its rows in one message.
  void send_products(const Slab& slab) {
    // Each PE starts with the next one's rows, so that they do not all write to the same peer at once.
    const int owners = call_.size() - (own_pass() ? 1 : 0);
    const auto owner_at = [&](int64_t turn) { return static_cast<int>((call_.rank() + 1 + turn) % call_.size()); };
    const Address lane = terms_of(slab, call_.rank());
    const auto place_for = [&](int owner) {
      std::byte* const there = call_.mapped(owner, lane);
      return there != nullptr ? there : terms_of(slab, call_.size() + owner).local();
    };
    std::array<int64_t, kMaxPes + 1> first_index;
    first_index[0] = 0;
    for (int turn = 0; turn < owners; ++turn) {
      product_.add_rows(rows_in(slab, owner_at(turn)));
      first_index[turn + 1] = first_index[turn] + rows_in(slab, owner_at(turn)).count;
    }
    product_.multiply(slab.columns, Peers::kWaiting, [&](int64_t index, Range columns, float* values) {
      const int64_t turn =
          std::upper_bound(first_index.begin(), first_index.begin() + owners, index) - first_index.begin() - 1;
      std::memcpy(place_for(owner_at(turn)) + 4 * slab.index(index - first_index[turn], columns.first), values,
                  4 * columns.count);
    });
    call_.send_to_all(Channel::kSent, lane, [&](int owner) {
      return std::span(place_for(owner),
                       call_.mapped(owner, lane) != nullptr ? 0 : 4 * rows_in(slab, owner).count * slab.stride());
    });
  }

  void reduce_own_rows(const Slab& slab) {
    call_.await_all(Channel::kSent);
    const int me = call_.rank();
    const Range rows = rows_in(slab, me);
    if (own_pass()) {
      product_.add_rows(rows);
      product_.multiply(slab.columns, to_all_ ? Peers::kWaiting : Peers::kMayFinish,
                        [&](int64_t row, Range columns, float* values) {
                          reduce_row(slab, row, columns, reinterpret_cast<std::byte*>(values));
                        });
    } else {
      const auto reduce = [&](Range some, Range part, std::byte* /*scratch*/) {
        const Traced traced(call_.tracer(), Activity::kCompute, "reduce");
        const Range columns = slab.columns.part(part.first, part.count);
        for (int64_t row = some.first; row < some.end(); ++row)
          reduce_row(slab, row, columns, terms_of(slab, me).local() + 4 * slab.index(row, columns.first));
      };
      call_.job().pool().parallel_tiles(rows.count, slab.columns.count, 8 * kKiB / call_.size(), reduce);
    }
    if (!to_all_) return;
    const Address sums = sums_of(slab, me);
    call_.send_to_all(Channel::kReturned, sums, [&](int rank) {
      return std::span(sums.local(), call_.mapped(rank, sums) != nullptr ? 0 : rows.count * slab.stride() * out_size());
    });
  }

  /// `mine` is this PE's term, and is used up.
  void reduce_row(const Slab& slab, int64_t row, Range columns, std::byte* mine) const {
    std::array<const std::byte*, kMaxPes> terms;
    const int me = call_.rank();
    const int64_t index = slab.index(row, columns.first);
    for (int rank = 0; rank < call_.size(); ++rank)
      terms[rank] = rank == me ? mine : terms_of(slab, rank).local() + 4 * index;
    const int64_t out_row = (to_all_ ? owned(me).first : 0) + slab.rows.first + row;
    const std::byte* sum = product_.store(out_row, columns, std::span(terms).first(call_.size()), mine);
    for (int rank = 0; mapped_ && rank < call_.size(); ++rank) {
      if (rank != me) hand_back(terms_of(slab, rank).local() + 4 * index, 4 * columns.count);
    }
    // Over a network this PE's own lane gets the sums too, to be sent from.
    for (int step = mapped_ ? 1 : 0; to_all_ && step < call_.size(); ++step) {
      std::byte* const place = call_.mapped((me + step) % call_.size(), sums_of(slab, me) + index * out_size());
      if (place != nullptr) std::memcpy(place, sum, columns.count * out_size());
    }
  }

  void collect_rows(const Slab& slab) {
    call_.await_all(Channel::kReturned);
    for (int owner = 0; owner < call_.size(); ++owner) {
      const Range rows = rows_in(slab, owner);
      if (owner == call_.rank()) continue;
      const auto copy = [&](Range some, Range part, std::byte* /*scratch*/) {
        const Traced traced(call_.tracer(), Activity::kTransfer, "collect rows");
        const Range columns = slab.columns.part(part.first, part.count);
        const TensorView to = rows_of(rows_of(operands_.out, rows.part(some.first, some.count)).transposed(), columns);
        std::byte* const from = sums_of(slab, owner).local() + slab.index(some.first, columns.first) * out_size();
        copy_matrix(to.transposed(), {from, to.dtype(), {some.count, part.count}, {slab.stride(), 1}});
        for (int64_t row = 0; mapped_ && row < some.count; ++row)
          hand_back(from + row * slab.stride() * out_size(), part.count * out_size());
      };
      call_.job().pool().parallel_tiles(rows.count, slab.columns.count, 16 * kKiB, copy);
    }
  }

  Collective& call_;
  const Operands& operands_;
  Product product_;
  const bool to_all_;
  const bool mapped_ = call_.group().is_mapped();
  const Pipeline pipeline_{.lag = mapped_ ? 0 : 1};
  int64_t height_ = 0;
  int64_t width_ = 0;
  int64_t rounds_ = 0;
  int64_t buffer_bytes_ = 0;
  Address workspace_;
};

}  // namespace

void matmul_reduce(Collective& call, const Operands& operands, bool to_all) {
  MatmulReduce(call, operands, to_all).run();
}

}  // namespace symfuse::detail
