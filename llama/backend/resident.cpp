#include "backend/resident.h"

#include <algorithm>

#include "backend/buffer.h"
#include "backend/cache_layer.h"
#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

/// Every PE reads a smaller matrix, such as a router of few experts, in less time than an exchange takes.
constexpr int64_t kLeastCopyToSlice = 256 << 10;

/// No graph writes it. llama.cpp does not mark an adapter's buffers as weights.
bool is_constant(const ggml_tensor& tensor) {
  const std::string_view name = tensor.name;
  return tensor.buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS || name.ends_with(".lora_a") ||
         name.ends_with(".lora_b");
}

}  // namespace

Resident::Resident(const ggml_tensor& tensor) : tensor_(tensor), span_(span_of(tensor)) {}

Resident* Resident::of(const ggml_tensor* tensor) {
  return is_in_our_buffer(tensor) ? static_cast<Resident*>(base_of(*tensor).extra) : nullptr;
}

void Resident::note_change(Span part) {
  const Address first = unsent_.bytes > 0 ? std::min(unsent_.first, part.first) : part.first;
  unsent_ = {first, static_cast<int64_t>(std::max(unsent_.end(), part.end()) - first)};
  is_copy_current_ = false;
}

void Resident::note_zeros() {
  split_.reset();
  unsent_ = {};
  has_unsent_zeros_ = true;
  is_copy_current_ = false;
}

void Resident::mirror(Leader& leader) {
  if (is_mirrored_ && unsent_.bytes == 0 && !has_unsent_zeros_) return;
  leader.give(Mirror{span_, unsent_, has_unsent_zeros_});
  unsent_ = {};
  has_unsent_zeros_ = false;
  is_mirrored_ = true;
}

void Resident::split(Leader& leader, const StateRows& rows) {
  mirror(leader);
  split_ = rows;
}

void Resident::collect(Leader& leader, Span part) const {
  if (!split_) return;
  const auto [first, count] = rows_in(tensor_, part);
  for (int64_t row = first; row < first + count; ++row)
    leader.give(CollectState{{span_.first + row * tensor_.nb[1], split_->heads, split_->head_bytes}});
}

void Resident::unsplit(Leader& leader) {
  if (!split_) return;
  collect(leader, span_);
  split_.reset();
  note_change(span_);
}

const PackedTensor& Resident::pack_copy(Leader& leader, Role role) {
  if (!copy_) {
    const bool is_sliced = role != Role::kDense || leader.world().size() == 1 ||
                           (span_.bytes >= kLeastCopyToSlice && leader.is_worth_slicing(span_.bytes));
    copy_ = {role, is_sliced ? Holder::kSplit : holder_of_whole(leader, tensor_)};
  }
  if (!is_copy_current_) copy_->pack(leader, tensor_, static_cast<const std::byte*>(tensor_.data));
  is_copy_current_ = true;
  return *copy_;
}

void Resident::restore_bytes(Leader& leader, Holder reader) {
  if (is_restored_) return;
  Reserve room{.sliced = 0};
  (reader == Holder::kAll ? room.whole : room.on_leader) = span_.bytes;
  leader.give(room);
  Mapping::open(span_);
  packed.value().unpack(leader, tensor_, {static_cast<std::byte*>(tensor_.data), ggml_nbytes(&tensor_)}, 0);
  note_change(span_);
  is_restored_ = true;
}

void Resident::drop(Leader& leader) {
  for (const std::optional<PackedTensor>& weights : {packed, copy_}) {
    for (int i = 0; weights && i < weights->count; ++i) leader.drop(weights->ids.at(i));
  }
  if (layer.use_count() == 1) leader.drop(layer->id());
  layer.reset();
}

Holder holder_of_whole(const Leader& leader, const ggml_tensor& matrix) {
  return is_on_layers_device(&matrix) && !leader.pe_without_kernels() ? Holder::kAll : Holder::kLeader;
}

const PackedTensor* packed(const ggml_tensor* tensor) {
  const Resident* const resident = Resident::of(tensor);
  return resident != nullptr && resident->packed && tensor->view_src == nullptr ? &*resident->packed : nullptr;
}

std::optional<Role> role_in_product(const ggml_tensor& node) {
  const bool is_routed = node.op == GGML_OP_MUL_MAT_ID;
  if ((node.op != GGML_OP_MUL_MAT && !is_routed) || !float_type_of(*node.src[1])) return std::nullopt;
  const ggml_tensor& matrix = *node.src[0];
  const ggml_tensor& x = *node.src[1];
  if (const PackedTensor* const weights = packed(&matrix))
    return (weights->role != Role::kDense) == is_routed ? std::optional(weights->role) : std::nullopt;

  // ggml turns a product with a Hadamard matrix into the fast transform.
  if (Resident::of(&matrix) == nullptr || matrix.view_src != nullptr || !is_constant(matrix) || matrix.ne[3] != 1 ||
      !format_of(matrix.type) || node.op_params[1] == GGML_HINT_SRC0_IS_HADAMARD)
    return std::nullopt;
  if (is_routed) return Role::kExperts;
  if (matrix.ne[2] == 1) return Role::kDense;
  return x.ne[2] == matrix.ne[2] ? std::optional(Role::kHeads) : std::nullopt;
}

}  // namespace symfuse::llama
