#include "array.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include <symfuse/info.h>

#include "usage_error.h"

namespace symfuse::cli {
namespace {

template <class Body>
void with_element_type(DType type, Body body) {
  if (type == DType::kFloat16) return body(Float16{});
  if (type == DType::kBFloat16) return body(BFloat16{});
  if (type == DType::kInt8) return body(std::int8_t{});
  return body(float{});
}

std::shared_ptr<void> zeroed_memory(int64_t bytes) {
  std::shared_ptr<void> memory(std::calloc(std::max<int64_t>(bytes, 1), 1), std::free);
  if (!memory) throw Error(ErrorCode::kOutOfMemory, fmt::format("out of memory: cannot allocate {} bytes", bytes));
  return memory;
}

}  // namespace

int64_t bytes_of(DType type, const Dims& shape) {
  int64_t bytes = size_of(type);
  bool overflows = false;
  std::string product;
  for (const int64_t size : shape) {
    overflows |= __builtin_mul_overflow(bytes, size, &bytes);
    product += fmt::format("{}{}", product.empty() ? "" : " x ", size);
  }
  if (overflows) throw UsageError("an array of {} {} values overflows 64 bits", product, name_of(type));
  return bytes;
}

void check_memory(double bytes) {
  const auto available = static_cast<double>(machine_info().available_bytes);
  if (bytes <= available) return;
  throw Error(ErrorCode::kOutOfMemory,
              fmt::format("out of memory: this shape needs {:.1f} GiB, and {:.1f} GiB is available", bytes / 0x1p30,
                          available / 0x1p30));
}

Array::Array(DType type, const Dims& shape) : Array(type, shape, zeroed_memory(bytes_of(type, shape))) {}

Array::Array(DType type, const Dims& shape, std::shared_ptr<void> memory)
    : memory_(std::move(memory)),
      bytes_(static_cast<std::byte*>(memory_.get()), bytes_of(type, shape)),
      view_(memory_.get(), type, shape) {}

void Array::randomize(std::uint64_t seed, std::uint64_t stream, float deviation) const {
  Random random(seed, stream);
  if (size_of(dtype()) == 1) {
    for (std::size_t i = 0; i < bytes_.size(); i += 8) {
      const std::uint64_t bits = random.next();
      std::memcpy(&bytes_[i], &bits, std::min<std::size_t>(8, bytes_.size() - i));
    }
    return;
  }
  with_element_type(dtype(), [&]<class T>(T /*tag*/) {
    std::generate_n(data<T>(), count(), [&] { return static_cast<T>(random.normal() * deviation); });
  });
}

Resident::Resident(Array array, Device device) : array_(std::move(array)), view_(array_.view()) {
  if (device.is_cpu() || view_.rank() == 0) return;
  memory_ = {device, std::ssize(array_.bytes())};
  view_ = TensorView(memory_.data(), view_.dtype(), view_.shape()).on(device);
  copy_tensor(view_, array_.view());
}

void Resident::fetch() const {
  if (!view_.device().is_cpu()) copy_tensor(array_.view(), view_);
}

void read_values(std::span<double> out, const void* data, DType type, int64_t first, int64_t stride) {
  with_element_type(type, [&]<class T>(T /*tag*/) {
    const T* values = static_cast<const T*>(data) + first;
    for (int64_t i = 0; i < std::ssize(out); ++i) out[i] = static_cast<float>(values[i * stride]);
  });
}

std::vector<int64_t> evenly_spaced(int64_t count, double affordable) {
  std::vector<int64_t> rows(std::min(count, std::max<int64_t>(2, static_cast<int64_t>(affordable))));
  for (int64_t i = 1; i < std::ssize(rows); ++i) rows[i] = i * (count - 1) / (std::ssize(rows) - 1);
  return rows;
}

float round_to(DType type, double value) {
  auto result = static_cast<float>(value);
  with_element_type(type, [&]<class T>(T /*tag*/) { result = static_cast<float>(static_cast<T>(result)); });
  return result;
}

}  // namespace symfuse::cli
