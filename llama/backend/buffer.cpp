#include "backend/buffer.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <utility>

#include <fmt/core.h>

#include "backend/cache_files.h"
#include "backend/report.h"
#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

constinit std::atomic<int> failed_buffers = 0;
constinit std::atomic<bool> has_new_buffer = false;

/// llama.cpp's names for a layer's keys and values.
bool is_kv_cache(std::string_view name) { return name.starts_with("cache_k_l") || name.starts_with("cache_v_l"); }

/// It takes memory only where it is written.
Mapping reserve(std::size_t size) {
  const auto bytes = static_cast<int64_t>(size);
  const bool is_for_weights = offers().are_open();
  Leader::Turn()->give(Reserve{.sliced = bytes, .is_for_weights = is_for_weights});
  if (is_for_weights) has_new_buffer = true;
  return Mapping(bytes, /*is_open=*/false);
}

/// For the calls that cannot fail in ggml's interface: whatever followed would be wrong.
void or_end_program(const ggml_tensor& tensor, const std::function<void()>& step) {
  try {
    step();
  } catch (const std::exception& error) {
    end_program(fmt::format("cannot reach {}: {}", tensor.name, error.what()));
  }
}

class Buffer {
 public:
  explicit Buffer(std::size_t bytes) : memory_(reserve(bytes)) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  ~Buffer() {
    for (Resident& resident : residents_) tidy_up([&](Leader& leader) { resident.drop(leader); });
    if (!residents_.empty()) tidy_up([&](Leader& leader) { leader.give(Unmirror{memory_.span()}); });
    failed_buffers -= has_failed_ ? 1 : 0;
  }

  static Buffer& of(ggml_backend_buffer_t buffer) { return *static_cast<Buffer*>(buffer->context); }
  void* base() const { return memory_.data(); }

  void admit(ggml_tensor& tensor) {
    if (tensor.view_src != nullptr) return;
    if (tensor.buffer->usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE) {
      if (!std::exchange(has_data_, true)) Mapping::open(memory_.span());
      return;
    }
    // Tensors arrive by rising address, unless llama.cpp has freed them and fills the buffer again.
    for (; !residents_.empty() && residents_.back().span().end() > address_of(tensor); residents_.pop_back())
      residents_.back().drop(*Leader::Turn());
    Resident& resident = residents_.emplace_back(tensor);
    tensor.extra = &resident;
    const int64_t size = resident.span().bytes;
    if (const std::optional<Role> role = offers().role_of(tensor)) {
      const Leader::Turn leader;
      const bool is_sliced = role != Role::kDense || leader->is_worth_slicing(size);
      resident.packed = {*role, is_sliced ? Holder::kSplit : holder_of_whole(*leader, tensor)};
      (is_sliced ? demand_.sliced : demand_.whole) += size;
      if (is_sliced) demand_.largest = std::max(demand_.largest, size);
      return;
    }
    Mapping::open(resident.span());
    demand_.on_leader += size;
    if (!is_kv_cache(tensor.name)) return;
    resident.cells = &cells_;
    if (std::string_view(tensor.name).starts_with("cache_k")) cells_.last_keys = &tensor;
  }

  void set(const ggml_tensor& tensor, std::span<const std::byte> data, std::size_t offset) {
    Resident* const resident = Resident::of(&tensor);
    const Span part{address_of(tensor) + offset, std::ssize(data)};
    if (resident == nullptr) return copy_in(data, part);
    const auto load = [&] {
      const Leader::Turn leader;
      if (tensor.buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS && !std::exchange(has_data_, true))
        check_room(*leader, data);
      if (resident->packed) return pack(*leader, *resident, data);
      copy_in(data, part);
      resident->note_change(part);
      if (resident->is_split()) resident->mirror(*leader);  // Before the change grows over rows that PE 0 lacks.
    };
    if (has_failed_ || succeeds(load, fmt::format("cannot load {}: ", tensor.name))) return;
    has_failed_ = true;
    ++failed_buffers;
  }

  static void get(const ggml_tensor& tensor, std::span<std::byte> data, std::size_t offset) {
    const Resident* const resident = Resident::of(&tensor);
    const Span part{address_of(tensor) + offset, std::ssize(data)};
    if (resident != nullptr && resident->packed) {
      const auto first = static_cast<int64_t>(part.first - resident->span().first);
      return or_end_program(tensor,
                            [&] { resident->packed->unpack(*Leader::Turn(), resident->tensor(), data, first); });
    }
    if (resident != nullptr) or_end_program(tensor, [&] { resident->collect(*Leader::Turn(), part); });
    std::memcpy(data.data(), reinterpret_cast<const void*>(part.first), data.size());
  }

  void clear(std::uint8_t value) {
    const auto clear_all = [&] {
      const Leader::Turn leader;
      cells_.forget_all();
      for (Resident& resident : residents_) {
        if (resident.packed) continue;
        if (resident.layer) resident.layer->empty(*leader);
        Mapping::zero(resident.span());
        resident.note_zeros();
        if (value == 0) continue;
        std::memset(resident.tensor().data, value, resident.span().bytes);
        resident.note_change(resident.span());
      }
    };
    if (!residents_.empty()) or_end_program(residents_[0].tensor(), clear_all);
  }

 private:
  static void copy_in(std::span<const std::byte> data, Span part) {
    std::ranges::copy(data, reinterpret_cast<std::byte*>(part.first));
  }

  /// When the `first` tensor arrives all sizes are known, and llama.cpp has loaded the weights that it keeps itself.
  void check_room(Leader& leader, std::span<const std::byte> first) const {
    Reserve order = demand_;
    const Origin origin = model_files().find(first.data());
    order.is_in_file = origin.file.has_value();
    // Without mmap, llama.cpp's buffer for reading grows to the largest tensor.
    if (!origin.is_mapped) order.on_leader += std::max<int64_t>(order.largest - std::ssize(first), 0);
    leader.give(order);
  }

  static void pack(Leader& leader, Resident& resident, std::span<const std::byte> data) {
    if (resident.packed->count > 0 || std::ssize(data) != resident.span().bytes)
      throw std::runtime_error(fmt::format("{} must be written once, and whole", resident.tensor().name));
    const Origin origin = model_files().find(data.data());
    resident.packed->pack(leader, resident.tensor(), data.data(), origin.file);
    if (origin.is_mapped) model_files().note_packed({reinterpret_cast<Address>(data.data()), std::ssize(data)});
  }

  const Mapping memory_;
  std::deque<Resident> residents_;
  Cells cells_;
  Reserve demand_{};
  bool has_data_ = false;
  bool has_failed_ = false;
};

/// Sets parts of tensors if `Void` is const, and gets them if not. They may lie in several of our buffers.
template <class Tensor, class Void>
void copy_all(ggml_backend_buffer_t /*buffer*/, Tensor* const* tensors, Void* const* data, const std::size_t* offsets,
              const std::size_t* sizes, std::size_t count) {
  constexpr bool kSets = std::is_const_v<Void>;
  std::vector<Piece> of_caches;
  for (std::size_t i = 0; i < count; ++i) {
    const std::span bytes(const_cast<std::byte*>(static_cast<const std::byte*>(data[i])), sizes[i]);
    if (Resident* const resident = Resident::of(tensors[i]); resident != nullptr && resident->cells != nullptr) {
      of_caches.push_back({resident, {address_of(*tensors[i]) + offsets[i], std::ssize(bytes)}, bytes.data()});
    } else if (kSets) {
      Buffer::of(base_of(*tensors[i]).buffer).set(*tensors[i], bytes, offsets[i]);
    } else {
      Buffer::get(*tensors[i], bytes, offsets[i]);
    }
  }
  if (!of_caches.empty())
    or_end_program(*tensors[0], [&] { (kSets ? restore_pieces : save_pieces)(*Leader::Turn(), of_caches); });
}

ggml_backend_buffer_t make_buffer(ggml_backend_buffer_type_t type, std::size_t bytes) {
  ggml_backend_buffer_i calls{};
  calls.free_buffer = [](ggml_backend_buffer_t buffer) { delete &Buffer::of(buffer); };
  calls.get_base = [](ggml_backend_buffer_t buffer) { return Buffer::of(buffer).base(); };
  calls.init_tensor = [](ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
    return succeeds([&] { Buffer::of(buffer).admit(*tensor); }) ? GGML_STATUS_SUCCESS : GGML_STATUS_ALLOC_FAILED;
  };
  calls.set_tensor = [](ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* data, std::size_t offset,
                        std::size_t size) { copy_all(buffer, &tensor, &data, &offset, &size, 1); };
  calls.get_tensor = [](ggml_backend_buffer_t buffer, const ggml_tensor* tensor, void* data, std::size_t offset,
                        std::size_t size) { copy_all(buffer, &tensor, &data, &offset, &size, 1); };
  calls.memset_tensor = [](ggml_backend_buffer_t buffer, ggml_tensor* tensor, std::uint8_t value, std::size_t offset,
                           std::size_t size) {
    buffer->iface.set_tensor(buffer, tensor, std::vector(size, value).data(), offset, size);
  };
#if GGML_BACKEND_API_VERSION >= 3
  calls.set_tensor_n = copy_all;
  calls.get_tensor_n = copy_all;
#endif
  calls.clear = [](ggml_backend_buffer_t buffer, std::uint8_t value) { Buffer::of(buffer).clear(value); };

  ggml_backend_buffer_t buffer = nullptr;
  succeeds([&] { buffer = ggml_backend_buffer_init(type, calls, new Buffer(bytes), bytes); });
  return buffer;
}

const char* name_for_layers(ggml_backend_buffer_type_t /*type*/) { return "SYMFUSE"; }
const char* name_for_weights(ggml_backend_buffer_type_t /*type*/) { return "SYMFUSE_WEIGHTS"; }

}  // namespace

ggml_backend_buffer_type make_buffer_type(Face face, ggml_backend_dev_t device) {
  ggml_backend_buffer_type_i calls{};
  calls.get_name = face == Face::kLayers ? name_for_layers : name_for_weights;
  calls.alloc_buffer = make_buffer;
  calls.get_alignment = [](ggml_backend_buffer_type_t /*type*/) { return std::size_t{64}; };
  return {calls, device, nullptr};
}

bool is_in_our_buffer(const ggml_tensor* tensor) {
  const ggml_backend_buffer* const buffer = tensor != nullptr ? base_of(*tensor).buffer : nullptr;
  return buffer != nullptr && buffer->buft->iface.alloc_buffer == make_buffer;
}

bool is_on_layers_device(const ggml_tensor* tensor) {
  return is_in_our_buffer(tensor) && base_of(*tensor).buffer->buft->iface.get_name == name_for_layers;
}

bool has_loading_failed() { return failed_buffers > 0; }
bool take_news_of_weights() { return has_new_buffer.exchange(false); }

}  // namespace symfuse::llama
