#include "runtime/gpu/devices.h"

#include <algorithm>
#include <cstring>

#include "base/errors.h"
#include "base/module.h"
#include "base/overlap.h"

namespace symfuse {
namespace detail {
namespace {

Cuda& cuda() {
  static Cuda& loaded = *load_module<Cuda*()>("cuda", "symfuse_cuda", "a GPU needs the CUDA back end")();
  return loaded;
}

}  // namespace

Gpu& gpu_of(Device device) {
  if (device.type != DeviceType::kCuda) fail(ErrorCode::kInvalidArgument, "{} is not a GPU", to_string(device));
  return cuda().gpu(device.index);
}

void check_resident(std::string_view name, const ConstTensorView& view, Device device) {
  check_device(name, view, device);
  if (device.is_cpu() || !is_given(view) || std::ranges::count(view.shape(), 0) > 0) return;
  const Device found = gpu_of(device).locate(view.data());
  if (found == device) return;
  fail(ErrorCode::kInvalidArgument, "{} is said to be on {}, but its memory is on {}", name, to_string(device),
       to_string(found));
}

std::byte* GpuBuffer::reserve(Gpu& gpu, int64_t bytes, std::string_view purpose) {
  if (bytes <= size_) return data();
  const int64_t size = std::max(bytes, size_ + size_ / 2);  // So that sizes which creep up seldom stall the GPU.
  memory_.reset();
  size_ = 0;
  memory_ = kind_ == Kind::kPinned ? gpu.allocate_pinned(size, purpose) : gpu.allocate(size, purpose);
  size_ = size;
  return data();
}

}  // namespace detail

using namespace detail;

std::vector<GpuInfo> gpus() { return cuda().gpus(); }

GpuMemory::GpuMemory(Device device, std::int64_t bytes) {
  require(bytes >= 0, "GpuMemory: the size is {} bytes, expected 0 or more", bytes);
  Gpu& gpu = gpu_of(device);
  if (bytes > 0) memory_ = gpu.allocate(bytes, "a GpuMemory");
}

void copy_tensor(const TensorView& dest, const ConstTensorView& source, const CopyOptions& options) {
  const auto bytes = std::ssize(flat_input("copy_tensor: source", source));
  const auto room = std::ssize(flat_input("copy_tensor: dest", dest));
  check_dtype("copy_tensor: dest", dest, source.dtype());
  require(room == bytes, "copy_tensor: dest has {} bytes, and source has {}", room, bytes);
  check_resident("copy_tensor: source", source, source.device());
  check_resident("copy_tensor: dest", dest, dest.device());
  const Device device = source.device().is_cpu() ? dest.device() : source.device();
  if (bytes == 0) return;
  if (device.is_cpu()) return void(std::memmove(dest.data(), source.data(), bytes));
  check_apart({{"copy_tensor: dest", dest}}, {{"source", source}});
  gpu_of(device).copy(dest.data(), source.data(), bytes, options.stream);
  synchronize(device, options.stream);
}

void synchronize(Device device, Stream stream) {
  if (!device.is_cpu()) gpu_of(device).wait(stream);
}

}  // namespace symfuse
