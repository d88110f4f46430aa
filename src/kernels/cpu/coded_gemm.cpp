// A task's product with coded panels.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/cpu/panels.h"

namespace symfuse::detail {
namespace {

/// For each column of a stage.
constexpr int64_t factor_bytes(Factor type, int64_t groups) {
  const int64_t bits = bits_of(type) * groups;
  return (is_shared(type) ? 2 : 0) + (bits_of(type) >= 16 ? bits / 8 : round_up(bits, 32) / 8);
}

/// A lies as [stage][tile][block][row], so that tiles read it from front to back.
int64_t stage_bytes_of_a(const CodedKernel& kernel, int64_t rows) { return rows * kStageBlocks * kernel.packed_bytes; }
int64_t tile_rows_for(const CodedKernel& kernel, int64_t rows) {
  return rows <= kernel.direct_rows ? rows : kernel.rows;
}

/// Gives a stage of a row at a time, in the matrix's order of inputs and in its encoding, padded to whole blocks.
class StageReader {
 public:
  StageReader(const KernelTable& table, Encoding encoding, Row row, std::span<const std::int32_t> order)
      : table_(table), encoding_(encoding), row_(row), order_(order) {}

  const std::byte* read(Range inputs) {
    if (row_.type == DType::kInt8) return row_.data + int8_block_bytes(inputs.first);
    const std::byte* const values = in_order(inputs);
    auto* const converted = reinterpret_cast<std::byte*>(converted_);
    if (encoding_ == Encoding::kInt8Blocks) {
      kernels_for(table_, row_.type).quantize_blocks(converted, values, inputs.count);
      return converted;
    }
    if (row_.type == DType::kFloat32 && inputs.count % kBlockInputs == 0) return values;
    kernels_for(table_, row_.type).widen(converted_, values, inputs.count);
    std::fill(converted_ + inputs.count, converted_ + round_up(inputs.count, kBlockInputs), 0.F);
    return converted;
  }

 private:
  const std::byte* in_order(Range inputs) {
    const int64_t size = size_of(row_.type);
    if (order_.empty()) return row_.data + inputs.first * size;
    for (int64_t i = 0; i < inputs.count; ++i) {
      const std::byte* const from = row_.data + order_[inputs.first + i] * size;
      size == 4 ? std::memcpy(&gathered_[4 * i], from, 4) : std::memcpy(&gathered_[2 * i], from, 2);
    }
    return gathered_;
  }

  alignas(kCacheLine) std::byte gathered_[4 * kStageInputs];
  float converted_[kStageInputs];
  const KernelTable& table_;
  Encoding encoding_;
  Row row_;
  std::span<const std::int32_t> order_;
};

}  // namespace

CodedPanels::CodedPanels(const KernelTable& table, Coding coding, int64_t depth, bool quantize_activations,
                         const Caches& caches)
    : table_(&table),
      coding_(coding),
      encoding_(quantize_activations && table.coded_int8->by_codes[static_cast<int>(coding.codes)].pack != nullptr
                    ? Encoding::kInt8Blocks
                    : Encoding::kFloats),
      depth_(depth),
      groups_(kStageInputs / coding.group),
      offsets_at_(table.panel_columns * factor_bytes(coding.scales, groups_)),
      codes_at_(offsets_at_ + table.panel_columns * (has_marks() ? 4 : factor_bytes(coding.offsets, groups_))),
      block_bytes_(int64_t{table.panel_columns} * bits_in_block(kind_of(coding.codes)) / 8),
      expanded_bytes_(std::clamp(caches.l1 / 2, kMostExpandedBytes / 2, kMostExpandedBytes)),
      pass_bytes_(caches.l2 / 2) {}

int64_t CodedPanels::panel_bytes() const {
  return ceil_div(depth_, kStageInputs) * codes_at_ + ceil_div(depth_, kBlockInputs) * block_bytes_;
}

void CodedPanels::decode_factors(const std::byte* stage, float* scales, float* offsets) const {
  FactorArgs factors{stage, groups_, std::max(1, coding_.group / kBlockInputs),
                     static_cast<float>(kind_of(coding_.codes).middle), scales};
  table_->factors.scales[static_cast<int>(coding_.scales)](scales, factors);
  if (coding_.offsets == Factor::kNone) return;
  factors.stored += offsets_at_;
  table_->factors.offsets[static_cast<int>(coding_.offsets)](offsets, factors);
}

bool CodedPanels::is_finite(const std::byte* panel) const {
  for (int64_t first = 0; first < depth_; first += kStageInputs, panel += stage_bytes()) {
    if (!has_finite_factors(panel) || (has_marks() && marks_of(panel).nan != 0)) return false;
  }
  return true;
}

bool CodedPanels::has_finite_factors(const std::byte* stage) const {
  // No small integer takes a finite fp16 anywhere near overflow, so such factors need no decoding.
  const auto halves_in = [&](Factor type) { return is_shared(type) ? 1 : type == Factor::kFp16 ? groups_ : 0; };
  const auto are_finite_at = [&](int64_t offset, int64_t halves) {
    return are_finite({stage + offset, stage + offset + 2 * halves * table_->panel_columns}, DType::kFloat16);
  };
  if (halves_in(coding_.scales) > 0)
    return are_finite_at(0, halves_in(coding_.scales)) && are_finite_at(offsets_at_, halves_in(coding_.offsets));

  std::array<float, kStageFactors * kColumnStep * 2> room;
  const int64_t scales = int64_t{table_->panel_columns} * std::max<int64_t>(groups_, kStageBlocks);
  const std::span factors = std::span(room).first(coding_.offsets == Factor::kNone ? scales : 2 * scales);
  decode_factors(stage, factors.data(), factors.data() + scales);
  return are_finite(std::as_bytes(factors), DType::kFloat32);
}

class CodedPanels::Product {
 public:
  Product(const CodedPanels& b, const Task& task)
      : b_(b),
        task_(task),
        kernel_(b.kernel(task.rows.type)),
        buffers_(*new (task.room) Buffers),
        rows_(task.rows.count),
        columns_(b.table_->panel_columns),
        panel_bytes_(b.panel_bytes()),
        is_direct_(rows_ <= kernel_.direct_rows),
        panels_at_once_(is_direct_ ? kernel_.direct[rows_ - 1].panels : 1),
        tile_rows_(tile_rows_for(kernel_, rows_)) {
    // The kernels fetch the rest of the next stage as they go, each block of each tile a share of it.
    const int64_t share = ceil_div(b.stage_bytes() - head_bytes_, kStageBlocks * ceil_div(rows_, tile_rows_));
    args_.panel_stride = panel_bytes_;
    args_.halves = b.coding_.group < kBlockInputs;
    args_.sums_stride = task.sums_stride;
    args_.prefetch_step = share;
    args_.prefetch_lines = ceil_div(share, kCacheLine);
  }

  void run() {
    const int64_t stages = ceil_div(b_.depth_, kStageInputs);
    const int64_t pass = ceil_div(stages, ceil_div(stages, std::max<int64_t>(1, b_.pass_bytes_ / a_stage_bytes())));
    for (int64_t first = 0; first < stages; first += pass) {
      const Range part = Range{0, stages}.part(first, pass);
      const int64_t next_pass = part.end() < stages ? part.end() * b_.stage_bytes() : task_.panels * panel_bytes_;
      for (const PanelRun& run : task_.runs) sweep(run, part, task_.after(run, first * b_.stage_bytes(), next_pass));
    }
  }

 private:
  /// What a task keeps in its room.
  struct alignas(kCacheLine) Buffers {
    std::byte expanded[kMostExpandedBytes];
    float scales[kStageFactors * kColumnStep];
    float offsets[kStageFactors * kColumnStep];
  };
  static_assert(sizeof(Buffers) <= kGemmRoom);

  int64_t a_stage_bytes() const { return stage_bytes_of_a(kernel_, rows_); }

  /// One pass over a run. `after` is what will be read next.
  void sweep(const PanelRun& run, Range stages, std::uintptr_t after) {
    for (int64_t panel = 0; panel < task_.panels; panel += panels_at_once_) {
      const std::byte* const first = run.first + panel * panel_bytes_ + stages.first * b_.stage_bytes();
      const std::uintptr_t next_panels =
          panel + panels_at_once_ < task_.panels ? as_number(first) + panels_at_once_ * panel_bytes_ : after;
      std::byte* const sums = run.sums + 4 * panel * columns_;
      for (int64_t row = 0; stages.first == 0 && row < rows_; ++row)
        std::memset(sums + row * task_.sums_stride, 0, 4 * panels_at_once_ * columns_);
      for (int64_t index = 0; index < stages.count; ++index) {
        const std::byte* const stage = first + index * b_.stage_bytes();
        const std::uintptr_t next_stage = index + 1 < stages.count ? as_number(stage) + b_.stage_bytes() : next_panels;
        args_.prefetch = is_one_stream_ ? as_number(stage) + lead_bytes_ : next_stage;
        decode_factors(stage);
        args_.prefetch += head_bytes_;
        const std::byte* const a = task_.rows.data + (stages.first + index) * a_stage_bytes();
        const int64_t blocks = ceil_div(b_.inputs_of(stages.first + index).count, kBlockInputs);
        is_direct_ ? multiply_directly(a, stage, blocks, sums) : multiply_expanded(a, stage, blocks, sums);
      }
    }
  }

  void decode_factors(const std::byte* stage) const {
    for (int64_t panel = 0; panel < panels_at_once_; ++panel) {
      const int64_t place = panel * kStageFactors * columns_;
      prefetch(args_.prefetch + panel * panel_bytes_, head_bytes_);
      b_.decode_factors(stage + panel * panel_bytes_, buffers_.scales + place, buffers_.offsets + place);
    }
  }

  void use_factors_from(int64_t block) {
    const int64_t first = block * (args_.halves ? 2 : 1) * columns_;
    args_.scales = buffers_.scales + first;
    args_.offsets = b_.coding_.offsets != Factor::kNone ? buffers_.offsets + first : nullptr;
  }

  /// A bit for each block of a stage that is known to have only normal codes.
  unsigned normal_blocks(const std::byte* stage) const {
    if (!b_.has_marks()) return 0;
    std::uint8_t tiny = 0;
    for (int64_t panel = 0; panel < panels_at_once_; ++panel) tiny |= b_.marks_of(stage + panel * panel_bytes_).tiny;
    return tiny ^ 255U;
  }

  void multiply_directly(const std::byte* a, const std::byte* stage, int64_t blocks, std::byte* sums) {
    const unsigned normal = normal_blocks(stage);
    args_.sums = sums;
    for (int64_t block = 0; block < blocks; block += args_.blocks) {
      const unsigned rest = normal >> block;
      const bool is_normal = (rest & 1) != 0;
      use_factors_from(block);
      args_.a = a + block * rows_ * kernel_.packed_bytes;
      args_.b = stage + b_.codes_at_ + block * b_.block_bytes_;
      args_.blocks = std::min<int64_t>(blocks - block, std::countr_zero(is_normal ? ~rest : rest));
      (is_normal ? kernel_.direct_if_normal : kernel_.direct)[rows_ - 1].run(args_);
      args_.prefetch += args_.blocks * args_.prefetch_step;
    }
  }

  void multiply_expanded(const std::byte* a, const std::byte* stage, int64_t blocks, std::byte* sums) {
    args_.b = buffers_.expanded;
    for (int64_t block = 0; block < blocks; block += args_.blocks) {
      args_.blocks = std::min(blocks - block, expanded_blocks_);
      kernel_.expand(buffers_.expanded, stage + b_.codes_at_ + block * b_.block_bytes_, args_.blocks);
      use_factors_from(block);
      for_each_tile(rows_, tile_rows_, [&](Range tile) {
        args_.a = a + (tile.first * kStageBlocks + block * tile.count) * kernel_.packed_bytes;
        args_.sums = sums + tile.first * task_.sums_stride;
        kernel_.tile[tile.count - 1].run(args_);
        args_.prefetch += args_.blocks * args_.prefetch_step;
      });
    }
  }

  const CodedPanels& b_;
  const Task& task_;
  const CodedKernel& kernel_;
  Buffers& buffers_;
  const int64_t rows_;
  const int64_t columns_;
  const int64_t panel_bytes_;
  const bool is_direct_;
  const int64_t panels_at_once_;
  const int64_t tile_rows_;
  const int64_t expanded_blocks_ = b_.expanded_bytes_ / kernel_.expanded_bytes;
  /// A wide panel is read from front to back, and a whole stage would be too far ahead. The CPU's own prefetcher keeps
  /// more lines under way than instructions can, and only helps while they are near. That counts for one row of bytes,
  /// which waits for memory alone. Anything else stops to compute, and needs the longer lead.
  const bool is_one_stream_ = is_direct_ && panels_at_once_ == 1 && columns_ == kColumnStep;
  const bool only_waits_ = rows_ == 1 && b_.coding_.codes == Codes::k8Bit && b_.encoding_ == Encoding::kInt8Blocks;
  const int64_t lead_bytes_ = only_waits_ ? 2 * kKiB : 6 * kKiB;
  /// How much of the next stage is fetched while the factors are decoded, so that memory is never idle.
  const int64_t head_bytes_ = is_one_stream_ ? b_.codes_at_ : is_direct_ ? 512 : 0;
  CodedArgs args_{};
};

const CodedKernel& CodedPanels::kernel(DType rows) const {
  const CodedKernels* const kernels =
      encoding_ == Encoding::kInt8Blocks ? table_->coded_int8 : kernels_for(*table_, rows).coded;
  return kernels->by_codes[static_cast<int>(coding_.codes)];
}

/// One row reads the most panels at once.
int64_t CodedPanels::column_step() const {
  return int64_t{table_->panel_columns} * kernel(DType::kFloat32).direct[0].panels;
}

int64_t CodedPanels::packed_bytes(int64_t rows, DType type) const {
  return ceil_div(depth_, kStageInputs) * stage_bytes_of_a(kernel(type), rows);
}

void CodedPanels::pack_row(const PackedRows& to, int64_t index, const std::byte* row,
                           std::span<const std::int32_t> order) const {
  const CodedKernel& packer = kernel(to.type);
  const Range tile = tile_of(to.count, tile_rows_for(packer, to.count), index);
  StageReader reader(*table_, encoding_, {row, to.type}, order);
  std::byte* place = to.data + (tile.first * kStageBlocks + index - tile.first) * packer.packed_bytes;
  for (int64_t first = 0; first < depth_; first += kStageInputs, place += stage_bytes_of_a(packer, to.count)) {
    const Range inputs = Range{0, depth_}.part(first, kStageInputs);
    packer.pack(place, tile.count * packer.packed_bytes, reader.read(inputs), ceil_div(inputs.count, kBlockInputs),
                coding_.group < kBlockInputs);
  }
}

void CodedPanels::multiply(const Task& task) const { Product(*this, task).run(); }

}  // namespace symfuse::detail
