#include "backend/packed_tensor.h"

#include <algorithm>

#include <fmt/core.h>

#include "backend/tensors.h"
#include "job/arrays.h"

namespace symfuse::llama {
namespace {

/// Every PE has room for the rows of one order.
constexpr int64_t kMostBytesToUnpack = 16 << 20;

Layout layout_of(Role role) {
  if (role == Role::kDense) return Layout::kDense;
  return role == Role::kHeads ? Layout::kHeads : Layout::kExperts;
}

}  // namespace

void PackedTensor::pack(Leader& leader, const ggml_tensor& tensor, const std::byte* data,
                        const std::optional<InFile>& file) {
  const int stacks = role == Role::kGateAndUp ? 2 : 1;
  Pack order{};
  order.layout = layout_of(role);
  order.holder = holder;
  order.matrices = tensor.ne[2];
  order.outputs = tensor.ne[1] / stacks;
  order.row_bytes = static_cast<int64_t>(tensor.nb[1]);
  order.matrix_stride = static_cast<int64_t>(tensor.nb[2]);
  order.turn = layer_of(tensor);
  format_of(tensor.type).value().copy(order.format.data(), order.format.size() - 1);
  std::string_view(tensor.name).copy(order.name.data(), order.name.size() - 1);
  for (int stack = 0; stack < stacks; ++stack) {
    const int64_t offset = stack * order.outputs * order.row_bytes;
    if (file) {
      order.file = {file->place.device, file->place.inode, file->place.offset + offset};
      leader.attachment().put(file->path);
    }
    order.id = stack < count ? ids.at(stack) : leader.new_id();
    leader.give(order, data + offset);
    ids.at(stack) = order.id;
    count = std::max(count, stack + 1);
  }
}

void PackedTensor::unpack(Leader& leader, const ggml_tensor& tensor, std::span<std::byte> data, int64_t offset) const {
  if (count == 0) throw std::runtime_error(fmt::format("{} has not been loaded", tensor.name));
  const auto row_bytes = static_cast<int64_t>(tensor.nb[1]);
  const int64_t outputs = tensor.ne[1] / count;
  std::vector<std::byte> whole_row;
  while (!data.empty()) {
    const int64_t row = offset / row_bytes;
    const int64_t skipped = offset % row_bytes;
    const int64_t whole_rows = skipped > 0 ? 0 : std::min(std::ssize(data), kMostBytesToUnpack) / row_bytes;
    const RowRange rows{row % outputs, std::clamp<int64_t>(whole_rows, 1, outputs - row % outputs)};
    const Unpack order{ids.at(row / outputs % count), row / tensor.ne[1], rows, row_bytes};
    const int64_t bytes = std::min(rows.count * row_bytes - skipped, std::ssize(data));
    leader.give(order, whole_rows > 0 ? data.data() : make_room(whole_row, row_bytes));
    if (whole_rows == 0) std::copy_n(whole_row.begin() + skipped, bytes, data.begin());
    data = data.subspan(bytes);
    offset += bytes;
  }
}

}  // namespace symfuse::llama
