#include "kernels/cpu/packed_weights.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/copy.h"
#include "base/errors.h"
#include "base/interruptible.h"
#include "base/overlap.h"

namespace symfuse::detail {
namespace {

/// An infinite bias is allowed, since models mask outputs with it.
void check_bias(std::string_view name, const Grid& bias, Outputs outputs) {
  for (int64_t i = 0; bias.data != nullptr && i < outputs.count; ++i)
    require(!std::isnan(bias.real(outputs[i])), "the bias of {} is nan at [{}]", name, outputs[i]);
}

}  // namespace

PackedWeights::Panels PackedWeights::panels_for(const KernelTable& table, const StackPlan& plan, const Caches& caches) {
  if (const auto* dense = std::get_if<Dense>(&plan.kind.layout)) return DensePanels(table, *dense, plan.inputs, caches);
  return CodedPanels(table, std::get<Coding>(plan.kind.layout), plan.inputs, plan.quantize_activations, caches);
}

PackedWeights::Sizes PackedWeights::sizes_for(const KernelTable& table, const StackPlan& plan) {
  if ((static_cast<double>(plan.outputs) + kColumnStep) * (static_cast<double>(plan.inputs) + kStageInputs) > 0x1p59) {
    fail(ErrorCode::kOutOfMemory, "out of memory: weights of shape [{}, {}] overflow 64 bits", plan.outputs,
         plan.inputs);
  }
  const auto measure = [&](const auto& panels) {
    const int64_t columns = round_up(plan.outputs, panels.column_step());
    int64_t end = 0;
    const auto append = [&](int64_t bytes) { return Range{std::exchange(end, end + bytes), bytes}; };
    return Sizes{panels.column_step(),
                 columns,
                 panels.panel_bytes(),
                 append(panels.kStartBytes * columns),
                 append(plan.kind.scaled ? 4 * columns : 0),
                 append(plan.kind.biased ? 4 * columns : 0),
                 append(plan.kind.ordered ? 4 * plan.inputs : 0),
                 columns / table.panel_columns * panels.panel_bytes(),
                 round_up(end, kCacheLine)};
  };
  return std::visit(measure, panels_for(table, plan, {}));
}

double PackedWeights::bytes_for(const KernelTable& table, const StackPlan& plan) {
  const Sizes sizes = sizes_for(table, plan);
  return static_cast<double>(plan.matrices) * static_cast<double>(sizes.panels_bytes + sizes.arrays_bytes);
}

void PackedWeights::reserve(const KernelTable& table, const ThreadPool& pool, const StackPlan& plan) {
  if (bytes_for(table, plan) > 0x1p62) {
    fail(ErrorCode::kOutOfMemory, "out of memory: weights of shape [{}, {}, {}] overflow 64 bits", plan.matrices,
         plan.outputs, plan.inputs);
  }
  table_ = &table;
  plan_ = plan;
  panels_ = panels_for(table, plan, pool.caches());
  packer_.reset();
  are_all_gguf_ = true;
  encoding_ = std::visit([](const auto& panels) { return panels.encoding(); }, panels_);
  sizes_ = sizes_for(table, plan);
  if (!memory_) memory_ = std::make_shared<Pages>();
  const int64_t held = memory_->size();
  memory_->reserve(plan.matrices * (sizes_.panels_bytes + sizes_.arrays_bytes), "packed weights");
  is_reordered_.assign(plan.kind.ordered ? plan.matrices : 0, false);
  parts_.clear();
  for (const auto& [node, seats] : pool.nodes()) {
    const Range steps = scaled_part(ceil_div(plan.outputs, kColumnStep), pool.threads(), seats);
    const Range part =
        parts_.emplace_back(Range{0, plan.outputs}.part(steps.first * kColumnStep, steps.count * kColumnStep));
    if (pool.nodes().size() > 1 && memory_->size() > held)
      memory_->prefer_node({plan.matrices * bytes_in({0, part.first}), plan.matrices * bytes_in(part)}, node);
  }
}

void PackedWeights::pack(ThreadPool& pool, int64_t index, const Stack& stack) {
  if (plan_.outputs == 0 || stack.experts() == 0) return;
  std::vector<Matrix> matrices(stack.experts());
  for (int64_t i = 0; i < stack.experts(); ++i) matrices[i] = stack.matrix(i);
  pack(pool, index, matrices, stack.read());
}

void PackedWeights::pack(ThreadPool& pool, int64_t index, std::span<const Matrix> matrices, Outputs outputs) {
  for (int64_t i = 0; plan_.kind.ordered && i < std::ssize(matrices); ++i) {
    is_reordered_[index + i] = !matrices[i].order.empty();
    std::ranges::copy(matrices[i].order, array<std::int32_t>(sizes_.order, index + i, 0));
  }
  are_all_gguf_ &= matrices[0].is_gguf();
  gguf_format_ = are_all_gguf_ ? matrices[0].format : nullptr;
  if (const auto* coded = std::get_if<CodedPanels>(&panels_);
      coded != nullptr && !(packer_ && packer_->reads(matrices[0])))
    packer_ = std::make_shared<const CodedPacker>(*coded, matrices[0]);
  const int64_t width = table_->panel_columns;
  const int64_t panels = sizes_.columns / width;
  // Threads that met in a new huge page would both clear it.
  const int64_t longest = ceil_div(4 * kHugePage, std::max<int64_t>(sizes_.panel_bytes, 1));
  pool.parallel_runs(std::ssize(matrices) * panels, longest, [&](Range some, std::byte* scratch) {
    for (int64_t each = some.first; each < some.end(); ++each) {
      Interruptible::poll();
      const int64_t column = each % panels * width;
      const Outputs own{outputs[column], outputs.step, Range{0, plan_.outputs}.part(column, width).count};
      pack_panel(index + each / panels, column, matrices[each / panels], own, scratch);
    }
  });
}

void PackedWeights::pack_panel(int64_t index, int64_t column, const Matrix& matrix, Outputs outputs,
                               std::byte* scratch) const {
  const auto copy = [&](float* to, const Grid& from) {
    for (int64_t i = 0; to != nullptr && i < outputs.count; ++i)
      to[i] = from.data != nullptr ? from.real(outputs[i]) : 1;
  };
  copy(scales(index, column), matrix.output_scales);
  copy(bias(index, column), matrix.bias);
  const PanelPlace place{panel(index, column), start(index, column), scales(index, column)};
  if (packer_) {
    packer_->pack(place.panel, matrix, outputs, scratch);
  } else {
    std::get<DensePanels>(panels_).pack(place, matrix, outputs, scratch);
  }
  if (matrix.name.empty()) return;
  // Looking at the packed form is quick, and only a suspect panel is read again to find the value.
  const std::span own_scales(place.scales, place.scales != nullptr ? outputs.count : 0);
  if (!are_finite(std::as_bytes(own_scales), DType::kFloat32) ||
      !std::visit([&](const auto& panels) { return panels.is_finite(place.panel); }, panels_))
    check_finite(matrix, plan_.kind.layout, outputs);
  check_bias(matrix.name, matrix.bias, outputs);
}

void PackedWeights::unpack(ThreadPool& pool, const TensorView& out, int64_t index, int64_t first,
                           int64_t own_first) const {
  check_view("out", out, 2);
  const int64_t count = out.size(0);
  require(0 <= index && index < plan_.matrices, "expert is {}, and there are {}", index, plan_.matrices);
  if (count == 0) return;
  require(first >= own_first && first - own_first <= plan_.outputs - count,
          "{} rows from row {} on are wanted, and this PE holds {} from row {} on", count, first, plan_.outputs,
          own_first);
  require(gguf_format_ != nullptr,
          "only a weight that came as a GGUF type, and that packing has not quantized, can be unpacked");
  check_dtype("out", out, DType::kUInt8);
  check_shape("out", out, {count, gguf_format_->bytes_of({0, plan_.inputs}).count});
  check_device("out", out, {});
  check_rows_contiguous("out", out);
  check_apart({{"out", out}}, {});

  const Range wanted{first - own_first, count};
  const int64_t width = table_->panel_columns;
  const int64_t first_panel = wanted.first / width;
  // A panel's rows are written 16 bytes at a time, all in turns. That is twice as fast in the cache as in memory.
  constexpr int64_t kRoom = ThreadPool::kScratchBytes / 2;
  const int64_t row_bytes = out.size(1);
  const bool is_staged = out.stride(0) == row_bytes && width * row_bytes <= kRoom;
  pool.parallel_ranges(ceil_div(wanted.end(), width) - first_panel, 1, [&](Range panels, std::byte* scratch) {
    for (int64_t each = first_panel + panels.first; each < first_panel + panels.end(); ++each) {
      const Range own = wanted.within({each * width, width});
      std::byte* const place = row_of(out, own.first - wanted.first);
      const RowPlaces rows{is_staged ? scratch + kRoom : place, out.stride(0)};
      const Range columns{own.first % width, own.count};
      if (packer_) {
        packer_->unpack(panel(index, each * width), columns, rows, scratch);
      } else {
        std::get<DensePanels>(panels_).unpack(panel(index, each * width), columns, rows);
      }
      copy_bytes(place, rows.first, own.count * row_bytes, Stores::kStreaming);
    }
  });
}

void PackedWeights::add_bias(std::string_view name, const Grid& bias) {
  later_bias_ = std::make_shared<float[]>(plan_.matrices * sizes_.columns + kColumnStep);
  for (int64_t index = 0; index < plan_.matrices; ++index) {
    check_bias(fmt::format("{}[{}]", name, index), {bias.at(index), bias.type, bias.column_stride},
               {0, 1, plan_.outputs});
    for (int64_t output = 0; output < plan_.outputs; ++output) *this->bias(index, output) = bias.real(index, output);
  }
}

std::byte* PackedWeights::panel(int64_t index, int64_t column) const {
  // The last part that has columns also has those that pad them.
  const Range part = *std::ranges::upper_bound(parts_, std::min(column, plan_.outputs - 1), {}, &Range::end);
  return memory_->data() + plan_.matrices * bytes_in({0, part.first}) + index * bytes_in(part) +
         (column - part.first) / table_->panel_columns * sizes_.panel_bytes;
}

std::span<const std::int32_t> PackedWeights::order(int64_t index) const {
  if (!plan_.kind.ordered || !is_reordered_[index]) return {};
  return {array<std::int32_t>(sizes_.order, index, 0), static_cast<std::size_t>(plan_.inputs)};
}

/// The rows' scales come first.
int64_t PackedWeights::packed_bytes(int64_t rows, DType type) const {
  const auto measure = [&](const auto& panels) { return plan_.inputs > 0 ? panels.packed_bytes(rows, type) : 0; };
  return round_up(4 * rows, kCacheLine) + round_up(std::visit(measure, panels_), kCacheLine);
}

PackedRows PackedWeights::packed_rows(std::byte* memory, int64_t rows, DType type) const {
  return {memory + round_up(4 * rows, kCacheLine), rows, encoding_ == Encoding::kInt8Row ? DType::kInt8 : type,
          reinterpret_cast<float*>(memory)};
}

void PackedWeights::pack_row(const PackedRows& to, int64_t index, Row row, std::span<const std::int32_t> order,
                             std::byte* scratch) const {
  if (row.type != to.type) {
    const auto quantize = kernels_for(*table_, row.type).quantize;
    row = {scratch, to.type, quantize(reinterpret_cast<std::int8_t*>(scratch), row.data, plan_.inputs)};
  }
  to.scales[index] = row.scale;
  if (plan_.inputs > 0) std::visit([&](const auto& panels) { panels.pack_row(to, index, row.data, order); }, panels_);
}

}  // namespace symfuse::detail
