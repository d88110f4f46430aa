#include "backend/buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <fstream>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "backend/report.h"
#include "job/leader.h"

namespace symfuse::llama {
namespace {

constinit std::atomic<int> failed_buffers = 0;
constinit std::atomic<bool> has_new_buffer = false;

std::uintptr_t page_of(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) & -static_cast<std::uintptr_t>(::getpagesize());
}

/// Whether llama.cpp hands over the file's own pages, and not a buffer that it has read them into.
bool is_in_mapped_file(const std::byte* data) {
  const std::uintptr_t page = page_of(data);
  std::ifstream maps("/proc/self/maps");
  std::uintptr_t from = 0;
  std::uintptr_t to = 0;
  char dash = 0;
  for (std::string rest; std::getline(maps >> std::hex >> from >> dash >> to, rest);) {
    if (from <= page && page < to) return rest.starts_with(" r--s");
  }
  return false;
}

/// llama.cpp keeps its mapping of the file, whose pages would count against the process for as long as it lives. Only
/// a shared mapping can give pages up without losing what is in them.
void release_if_mapped(const std::byte* data, std::size_t bytes) {
  const std::uintptr_t first = page_of(data + ::getpagesize() - 1);
  const std::uintptr_t end = page_of(data + bytes);
  if (first < end && is_in_mapped_file(data)) ::madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

class Buffer {
 public:
  explicit Buffer(std::size_t bytes) : bytes_(bytes) {
    Leader::Turn()->reserve({.sliced = static_cast<int64_t>(bytes)});
    base_ = ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base_ == MAP_FAILED)
      throw std::system_error(errno, std::generic_category(), "cannot map " + in_mebibytes(bytes) + " for weights");
    has_new_buffer = true;
  }

  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  ~Buffer() {
    for (const PackedTensor& tensor : packed_) {
      for (const WeightId id : std::span(tensor.ids).first(tensor.count)) {
        try {
          Leader::Turn()->drop(id);
        } catch (const std::exception&) {
          // The job has ended, which has been reported, and the workers' memory has gone with it.
        }
      }
    }
    ::munmap(base_, bytes_);
    failed_buffers -= has_failed_ ? 1 : 0;
  }

  static Buffer& of(ggml_backend_buffer_t buffer) { return *static_cast<Buffer*>(buffer->context); }
  void* base() const { return base_; }

  void admit(ggml_tensor& tensor) {
    if (tensor.view_src != nullptr) return;
    const auto size = static_cast<int64_t>(ggml_nbytes(&tensor));
    const std::optional<Role> role = offers().take_lookup(tensor) ? std::nullopt : role_of(tensor);
    const bool is_sliced = role && (role != Role::kDense || !Leader::Turn()->keeps_whole(size));
    (is_sliced ? demand_.sliced : demand_.on_leader) += size;
    if (is_sliced) demand_.largest = std::max(demand_.largest, size);
    if (role) {
      tensor.extra = &packed_.emplace_back(PackedTensor{*role});
      return;
    }
    const std::size_t bytes =
        reinterpret_cast<std::uintptr_t>(tensor.data) - page_of(tensor.data) + ggml_nbytes(&tensor);
    if (::mprotect(reinterpret_cast<void*>(page_of(tensor.data)), bytes, PROT_READ | PROT_WRITE) != 0)
      throw std::system_error(errno, std::generic_category(), fmt::format("no room for {}", tensor.name));
    plain_.emplace_back(static_cast<std::byte*>(tensor.data), ggml_nbytes(&tensor));
  }

  void set(ggml_tensor& tensor, std::span<const std::byte> data, std::size_t offset) {
    const auto load = [&] {
      if (!std::exchange(has_data_, true)) check_room(data);
      if (is_packed(tensor)) return pack(tensor, data);
      std::ranges::copy(data, static_cast<std::byte*>(tensor.data) + offset);
    };
    if (has_failed_ || succeeds(load, fmt::format("cannot load {}: ", tensor.name))) return;
    has_failed_ = true;
    ++failed_buffers;
  }

  static void get(const ggml_tensor& tensor, std::span<std::byte> data, std::size_t offset) {
    if (is_packed(tensor)) {  // This call cannot fail, and whatever it returned would be wrong.
      end_program(fmt::format("{} is read back, and is packed unless SYMFUSE_LLAMA_SKIP lists it", tensor.name));
    }
    std::memcpy(data.data(), static_cast<const std::byte*>(tensor.data) + offset, data.size());
  }

  void clear(std::byte value) const {
    for (const std::span<std::byte> tensor : plain_) std::ranges::fill(tensor, value);
  }

 private:
  static bool is_packed(const ggml_tensor& tensor) {
    return (tensor.view_src != nullptr ? tensor.view_src : &tensor)->extra != nullptr;
  }

  /// When the `first` tensor arrives all sizes are known, and llama.cpp has loaded the weights that it keeps itself.
  void check_room(std::span<const std::byte> first) const {
    Reserve order = demand_;
    // Without mmap, llama.cpp's buffer for reading grows to the largest tensor.
    if (!is_in_mapped_file(first.data())) order.on_leader += std::max<int64_t>(order.largest - std::ssize(first), 0);
    Leader::Turn()->reserve(order);
  }

  static void pack(const ggml_tensor& tensor, std::span<const std::byte> data) {
    auto* const target = static_cast<PackedTensor*>(tensor.extra);
    if (target == nullptr || target->count > 0 || data.size() != ggml_nbytes(&tensor))
      throw std::runtime_error(fmt::format("{} must be written once, and whole", tensor.name));
    const int stacks = target->role == Role::kGateAndUp ? 2 : 1;
    Pack order{};
    order.layout = target->role == Role::kDense ? Layout::kDense : Layout::kExperts;
    order.experts = tensor.ne[2];
    order.outputs = tensor.ne[1] / stacks;
    order.row_bytes = static_cast<int64_t>(tensor.nb[1]);
    format_of(tensor.type).value().copy(order.format.data(), order.format.size() - 1);
    std::string_view(tensor.name).copy(order.name.data(), order.name.size() - 1);
    for (const Leader::Turn leader; target->count < stacks; ++target->count) {
      const std::byte* const rows = &data[target->count * order.outputs * order.row_bytes];
      target->ids.at(target->count) = leader->pack(order, rows, static_cast<int64_t>(tensor.nb[2]));
    }
    release_if_mapped(data.data(), data.size());
  }

  const std::size_t bytes_;
  void* base_;
  std::deque<PackedTensor> packed_;
  std::vector<std::span<std::byte>> plain_;
  Reserve demand_{};
  bool has_data_ = false;
  bool has_failed_ = false;
};

ggml_backend_buffer_t make_buffer(ggml_backend_buffer_type_t type, std::size_t bytes) {
  ggml_backend_buffer_i calls{};
  calls.free_buffer = [](ggml_backend_buffer_t buffer) { delete &Buffer::of(buffer); };
  calls.get_base = [](ggml_backend_buffer_t buffer) { return Buffer::of(buffer).base(); };
  calls.init_tensor = [](ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
    return succeeds([&] { Buffer::of(buffer).admit(*tensor); }) ? GGML_STATUS_SUCCESS : GGML_STATUS_ALLOC_FAILED;
  };
  calls.set_tensor = [](ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* data, std::size_t offset,
                        std::size_t size) {
    Buffer::of(buffer).set(*tensor, {static_cast<const std::byte*>(data), size}, offset);
  };
  calls.get_tensor = [](ggml_backend_buffer_t /*buffer*/, const ggml_tensor* tensor, void* data, std::size_t offset,
                        std::size_t size) {
    Buffer::get(*tensor, {static_cast<std::byte*>(data), size}, offset);
  };
  calls.clear = [](ggml_backend_buffer_t buffer, std::uint8_t value) { Buffer::of(buffer).clear(std::byte{value}); };

  ggml_backend_buffer_t buffer = nullptr;
  succeeds([&] { buffer = ggml_backend_buffer_init(type, calls, new Buffer(bytes), bytes); });
  return buffer;
}

}  // namespace

ggml_backend_buffer_type_t weights_buffer_type(ggml_backend_dev_t device) {
  static ggml_backend_buffer_type type = [device] {
    ggml_backend_buffer_type_i calls{};
    calls.get_name = [](ggml_backend_buffer_type_t /*type*/) { return "SYMFUSE"; };
    calls.alloc_buffer = make_buffer;
    calls.get_alignment = [](ggml_backend_buffer_type_t /*type*/) { return std::size_t{64}; };
    return ggml_backend_buffer_type{calls, device, nullptr};
  }();
  return &type;
}

bool is_in_our_buffer(const ggml_tensor* tensor) {
  if (tensor == nullptr) return false;
  const ggml_backend_buffer* const buffer = (tensor->view_src != nullptr ? tensor->view_src : tensor)->buffer;
  return buffer != nullptr && buffer->buft->iface.alloc_buffer == make_buffer;
}

const PackedTensor* packed(const ggml_tensor* tensor) {
  return is_in_our_buffer(tensor) ? static_cast<const PackedTensor*>(tensor->extra) : nullptr;
}

bool has_loading_failed() { return failed_buffers > 0; }
bool take_news_of_weights() { return has_new_buffer.exchange(false); }

}  // namespace symfuse::llama
