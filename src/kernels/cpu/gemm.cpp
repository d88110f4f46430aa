#include "kernels/cpu/gemm.h"

#include <algorithm>
#include <cstring>

namespace symfuse::detail {
namespace {

constexpr std::size_t kMostBlocks = 1024;

/// With fewer steps than this for each thread, gate and up become tasks of their own, as long as their sums are small.
constexpr int64_t kFewSteps = 4;
constexpr int64_t kMostRowsApart = 32;
constexpr int64_t kHalfBytes = kMostRowsApart * kColumnStep * 4;

/// How much of A is packed at a time. A lone thread keeps it in L2. Several meet after each batch, so theirs are
/// longer.
int64_t batch_bytes(const ThreadPool& pool) {
  return pool.threads() == 1 ? pool.caches().l2 / 2 : std::clamp(pool.caches().l3 / 4, 4 * kMiB, 64 * kMiB);
}

}  // namespace

class Multiplier::Batch {
 public:
  Batch(Multiplier& owner, const BlockProducts& products, const Tracer& tracer)
      : owner_(owner), pool_(owner.pool_), products_(products), tracer_(tracer) {
    owner_.packings_.clear();
    owner_.blocks_.clear();
    owner_.strips_.clear();
  }

  /// Takes the blocks from `next` on that fit, and returns the one after them.
  int64_t take_blocks(int64_t next) {
    const int64_t room = batch_bytes(pool_);
    for (; next < products_.blocks && owner_.blocks_.size() < kMostBlocks; ++next) {
      const Block block = products_.block(next);
      if (block.rows.count == 0 || block.columns.count == 0) continue;
      if (bytes_ > room && !are_same(owner_.packings_.back().rows, block.rows)) break;
      PlannedBlock& planned = owner_.blocks_.emplace_back(PlannedBlock{next, block, {}});
      for (std::size_t i = 0; i < block.stacks.size(); ++i) {
        planned.packings[i] = packing_for(block.stacks[i], block);
        weight_bytes_ += block.stacks[i].bytes_in(block.columns);
      }
      tallest_ = std::max(tallest_, block.rows.count);
    }
    return next;
  }

  /// Returns the bytes of weights read.
  int64_t run() {
    if (owner_.blocks_.empty()) return 0;
    pack_rows();
    cut_strips();
    const Block& first = owner_.blocks_.front().block;
    const bool apart = first.stacks.size() == 2 && pool_.threads() > 1 && steps_ < kFewSteps * pool_.threads() &&
                       tallest_ <= kMostRowsApart;
    if (apart) {
      for (int64_t step = 0; step < steps_; ++step) owner_.meetings_[step].arrived.store(0, std::memory_order_relaxed);
      pool_.parallel_for(2 * steps_, [&](int64_t task, std::byte* scratch) { run_half(task / 2, task % 2, scratch); });
    } else {
      const int64_t longest = ceil_div(ceil_div(first.columns.count, kColumnStep), tasks_for(first, first.columns));
      pool_.parallel_runs(steps_, longest, [&](Range steps, std::byte* scratch) { run_steps(steps, scratch); });
    }
    return weight_bytes_;
  }

 private:
  bool are_same(Range some, Range others) const {
    const auto same_in = [&](auto all) {
      return all.empty() ||
             std::ranges::equal(all.subspan(some.first, some.count), all.subspan(others.first, others.count));
    };
    return same_in(products_.rows.data) && same_in(products_.rows.scales);
  }

  /// Gate and up, q, k and v, and the experts of a single token all take the same rows, one after the other.
  int64_t packing_for(const PackedWeights& stack, const Block& block) {
    std::vector<Packing>& packings = owner_.packings_;
    const std::span order = stack.order(block.matrix);
    for (auto index = std::ssize(packings) - 1; index >= 0; --index) {
      const Packing& known = packings[index];
      if (!are_same(known.rows, block.rows)) break;
      if (known.stack->panels() == stack.panels() && std::ranges::equal(known.order, order)) return index;
    }
    packings.push_back({&stack, order, block.rows, bytes_, rows_});
    bytes_ += stack.packed_bytes(block.rows.count, products_.rows.type);
    rows_ += block.rows.count;
    return std::ssize(packings) - 1;
  }

  PackedRows packed(const Packing& packing) const {
    return packing.stack->packed_rows(owner_.packed_.data() + packing.offset, packing.rows.count, products_.rows.type);
  }

  void pack_rows() {
    // A batch ends with a block that overflows it. Room for the tallest spares later calls from growing it.
    const PackedWeights& stack = *owner_.packings_.back().stack;
    const int64_t ample = batch_bytes(pool_) + 2 * stack.packed_bytes(kBlockRows, products_.rows.type);
    owner_.packed_.reserve(std::max(bytes_, std::min(ample, 128 * kMiB)), "packed rows");
    owner_.bytes_packed_ += bytes_;
    pool_.parallel_ranges(rows_, 4096 / (stack.plan().inputs + 1), [&](Range rows, std::byte* scratch) {
      const Traced traced(tracer_, Activity::kCompute, "pack rows");
      auto packing = std::ranges::upper_bound(owner_.packings_, rows.first, {}, &Packing::rows_before) - 1;
      for (; packing != owner_.packings_.end() && packing->rows_before < rows.end(); ++packing)
        pack_some(*packing, Range{rows.first - packing->rows_before, rows.count}, scratch);
    });
  }

  void pack_some(const Packing& packing, Range wanted, std::byte* scratch) const {
    const Rows& from = products_.rows;
    const PackedRows to = packed(packing);
    const Range rows = wanted.within({0, to.count});
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      const int64_t index = packing.rows.first + row;
      const Row source{from.data[index], from.type, from.scales.empty() ? 1 : from.scales[index]};
      packing.stack->pack_row(to, row, source, packing.order, scratch);
    }
  }

  /// The strips of each NUMA node come together, so that the pool deals them out to that node's threads.
  void cut_strips() {
    for (std::size_t node = 0; node < owner_.packings_[0].stack->parts().size(); ++node) {
      for (const PlannedBlock& planned : owner_.blocks_) {
        const Range columns = planned.block.columns.within(planned.block.stacks[0].parts()[node]);
        if (columns.count == 0) continue;
        owner_.strips_.push_back({&planned, columns, {steps_, ceil_div(columns.count, kColumnStep)}});
        steps_ = owner_.strips_.back().steps.end();
      }
    }
  }

  const Strip* strip_of(int64_t step) const {
    return &*std::ranges::upper_bound(owner_.strips_, step, {}, [](const Strip& strip) { return strip.steps.end(); });
  }

  static Range columns_of(const Strip& strip, Range steps) {
    const Range own = steps.within(strip.steps);
    return strip.columns.part((own.first - strip.steps.first) * kColumnStep, own.count * kColumnStep);
  }

  static int64_t tasks_for(const Block& block, Range columns) {
    return ceil_div(columns.count, kBlockColumns / std::ssize(block.stacks));
  }

  float factor_of(int64_t row) const { return products_.rows.factors.empty() ? 1 : products_.rows.factors[row]; }

  void run_steps(Range steps, std::byte* scratch) const {
    for (const Strip *strip = strip_of(steps.first), *last = strip_of(steps.end() - 1); strip <= last; ++strip) {
      const Range columns = columns_of(*strip, steps);
      for (int64_t task = 0, tasks = tasks_for(strip->planned->block, columns); task < tasks; ++task) {
        const Range part = aligned_part(columns.count, tasks, task, kColumnStep);
        run_task(*strip->planned, columns.part(part.first, part.count), scratch);
      }
    }
  }

  void run_task(const PlannedBlock& planned, Range columns, std::byte* scratch) const {
    products_.poll();
    const Traced traced(tracer_, Activity::kCompute, products_.name);
    const auto& [rows, stacks, matrix, all_columns] = planned.block;
    std::array<PackedRows, BlockSums::kMaxMatrices> a{};
    for (std::size_t i = 0; i < stacks.size(); ++i) a[i] = packed(owner_.packings_[planned.packings[i]]);
    const BlockSums sums({a.data(), stacks.size()}, stacks, matrix, columns, scratch);
    for (int64_t row = 0; row < rows.count; ++row) {
      RowPiece piece{planned.index, rows.first + row, columns, {}};
      for (int64_t i = 0; i < std::ssize(stacks); ++i)
        piece.values[i] = sums.finish(i, row, factor_of(piece.row), products_.rounding);
      products_.finish(piece);
    }
  }

  /// One step of one of two matrices. Whichever task ends second finishes both.
  void run_half(int64_t step, int64_t half, std::byte* scratch) const {
    products_.poll();
    const Traced traced(tracer_, Activity::kCompute, products_.name);
    const Strip& strip = *strip_of(step);
    const auto& [rows, stacks, matrix, all_columns] = strip.planned->block;
    const Range columns = columns_of(strip, {step, 1});
    const auto place = [&](int64_t which, int64_t row) {
      return reinterpret_cast<float*>(owner_.halves_.data() + (2 * step + which) * kHalfBytes) + row * kColumnStep;
    };
    const PackedRows a = packed(owner_.packings_[strip.planned->packings[half]]);
    const BlockSums sums({&a, 1}, stacks.subspan(half, 1), matrix, columns, scratch);
    for (int64_t row = 0; row < rows.count; ++row)
      std::memcpy(place(half, row), sums.finish(0, row, factor_of(rows.first + row), products_.rounding),
                  4 * kColumnStep);
    if (owner_.meetings_[step].arrived.fetch_add(1, std::memory_order_acq_rel) == 0) return;
    for (int64_t row = 0; row < rows.count; ++row)
      products_.finish({strip.planned->index, rows.first + row, columns, {place(0, row), place(1, row)}});
  }

  Multiplier& owner_;
  ThreadPool& pool_;
  const BlockProducts& products_;
  const Tracer& tracer_;
  int64_t bytes_ = 0;  ///< Of packed rows.
  int64_t rows_ = 0;
  int64_t tallest_ = 0;
  int64_t steps_ = 0;
  int64_t weight_bytes_ = 0;
};

int64_t Multiplier::run(const BlockProducts& products, const Tracer& tracer) {
  const std::lock_guard turn(turn_);
  if (meetings_.empty()) {
    packings_.reserve(BlockSums::kMaxMatrices * kMostBlocks);
    blocks_.reserve(kMostBlocks);
    strips_.reserve(pool_.nodes().size() * kMostBlocks);
    halves_.reserve(kFewSteps * pool_.threads() * 2 * kHalfBytes, "the sums of gate and up");
    meetings_ = std::vector<Meeting>(kFewSteps * pool_.threads());
  }
  int64_t weight_bytes = 0;
  for (int64_t next = 0; next < products.blocks;) {
    Batch batch(*this, products, tracer);
    next = batch.take_blocks(next);
    weight_bytes += batch.run();
  }
  return weight_bytes;
}

}  // namespace symfuse::detail
