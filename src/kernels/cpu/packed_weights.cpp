#include "kernels/cpu/packed_weights.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"

namespace symfuse::detail {

PackedWeights::Panels PackedWeights::panels_for(const KernelTable& table, const StackPlan& plan) {
  if (const auto* dense = std::get_if<Dense>(&plan.kind.layout)) return DensePanels(table, *dense, plan.inputs);
  return CodedPanels(table, std::get<Coding>(plan.kind.layout), plan.inputs, plan.quantize_activations);
}

PackedWeights::Sizes PackedWeights::sizes_for(const KernelTable& table, const StackPlan& plan) {
  if ((static_cast<double>(plan.outputs) + kColumnStep) * (static_cast<double>(plan.inputs) + kStageInputs) > 0x1p59) {
    fail(ErrorCode::kOutOfMemory, "out of memory: weights of shape [{}, {}] overflow 64 bits", plan.outputs,
         plan.inputs);
  }
  const auto measure = [&](const auto& panels) {
    const int64_t columns = round_up(plan.outputs, panels.column_step());
    int64_t end = columns / table.panel_columns * panels.panel_bytes();
    const auto append = [&](int64_t bytes) { return Range{std::exchange(end, end + bytes), bytes}; };
    return Sizes{panels.column_step(),
                 columns,
                 panels.panel_bytes(),
                 append(panels.kStartBytes * columns),
                 append(plan.kind.scaled ? 4 * columns : 0),
                 append(plan.kind.biased ? 4 * columns : 0),
                 append(plan.kind.ordered ? 4 * plan.inputs : 0),
                 round_up(end, kCacheLine)};
  };
  return std::visit(measure, panels_for(table, plan));
}

double PackedWeights::bytes_for(const KernelTable& table, const StackPlan& plan) {
  return static_cast<double>(plan.matrices) * static_cast<double>(sizes_for(table, plan).matrix_bytes);
}

void PackedWeights::reserve(const KernelTable& table, const StackPlan& plan) {
  if (bytes_for(table, plan) > 0x1p62) {
    fail(ErrorCode::kOutOfMemory, "out of memory: weights of shape [{}, {}, {}] overflow 64 bits", plan.matrices,
         plan.outputs, plan.inputs);
  }
  table_ = &table;
  plan_ = plan;
  panels_ = panels_for(table, plan);
  encoding_ = std::visit([](const auto& panels) { return panels.encoding(); }, panels_);
  sizes_ = sizes_for(table, plan);
  memory_.reserve(plan.matrices * sizes_.matrix_bytes, "packed weights");
  is_reordered_.assign(plan.kind.ordered ? plan.matrices : 0, false);
}

void PackedWeights::pack(ThreadPool& pool, int64_t index, const Matrix& matrix, int64_t first, int64_t step) {
  if (plan_.kind.ordered) {
    is_reordered_[index] = !matrix.order.empty();
    std::ranges::copy(matrix.order, part<std::int32_t>(sizes_.order, index, 0));
  }
  const int64_t width = table_->panel_columns;
  const auto pack_panel = [&](int64_t column, std::byte* scratch) {
    const Outputs outputs{first + column * step, step, Range{0, plan_.outputs}.part(column, width).count};
    const auto copy = [&](float* to, const Grid& from) {
      for (int64_t i = 0; to != nullptr && i < outputs.count; ++i)
        to[i] = from.data != nullptr ? from.real(outputs[i]) : 1;
    };
    copy(scales(index, column), matrix.output_scales);
    copy(bias(index, column), matrix.bias);
    const PanelPlace place{panel(index, column), start(index, column), scales(index, column)};
    std::visit([&](const auto& panels) { panels.pack(place, matrix, outputs, scratch); }, panels_);
  };
  pool.parallel_ranges(sizes_.columns / width, 1, [&](Range panels, std::byte* scratch) {
    for (int64_t each = panels.first; each < panels.end(); ++each) pack_panel(each * width, scratch);
  });
}

std::byte* PackedWeights::panel(int64_t index, int64_t column) const {
  return memory_.data() + index * sizes_.matrix_bytes + column / table_->panel_columns * sizes_.panel_bytes;
}

const std::int32_t* PackedWeights::order(int64_t index) const {
  return plan_.kind.ordered && is_reordered_[index] ? part<std::int32_t>(sizes_.order, index, 0) : nullptr;
}

}  // namespace symfuse::detail
