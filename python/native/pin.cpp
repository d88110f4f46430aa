// Keeping the memory of a PyTorch storage alive, for the torch.distributed backend.
//
// A reference to a storage does not do that, since a resize frees the memory under it. PyTorch's C++ library can count
// references to the memory itself, and has no Python interface for that.

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <memory>
#include <system_error>

#include "array.h"

namespace symfuse::python {

/// All that is needed of `c10::StorageImpl`: its first virtual function is the destructor. In an unnamed namespace the
/// compiler would know that nothing overrides that, and not make the call.
struct StorageImpl {
  virtual ~StorageImpl() = default;
};

namespace {

/// `c10::newStorageImplFromRefcountedDataPtr`, which makes a second storage that shares the memory of the first. It
/// takes and returns a `c10::Storage`, which is one owning pointer, and nothing else refers to the result.
using Share = std::unique_ptr<StorageImpl>(StorageImpl* const& storage);

/// An object that keeps the memory which `storage` has now. Both arguments are addresses.
nb::capsule pin(std::uintptr_t share, std::uintptr_t storage) {
  std::unique_ptr<StorageImpl> second = std::bit_cast<Share*>(share)(std::bit_cast<StorageImpl*>(storage));
  return {second.release(), [](void* owned) noexcept { delete static_cast<StorageImpl*>(owned); }};
}

struct Unmap {
  std::size_t bytes;
  void operator()(std::byte* start) const { ::munmap(start, bytes); }
};
using Mapping = std::unique_ptr<std::byte, Unmap>;

/// The `bytes` of shared memory at `address` once more, as a NumPy array that has a mapping of its own.
nb::object map_again(std::uintptr_t address, int64_t bytes) {
  const std::size_t offset = address % ::sysconf(_SC_PAGESIZE);
  // With an old size of zero, this makes a second mapping of the same pages.
  void* const start = ::mremap(std::bit_cast<void*>(address - offset), 0, offset + bytes, MREMAP_MAYMOVE);
  if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mapping a shared tensor");
  auto* const mapping = new Mapping(static_cast<std::byte*>(start), Unmap{offset + bytes});
  const nb::capsule owner(mapping, [](void* owned) noexcept { delete static_cast<Mapping*>(owned); });
  return wrap(mapping->get() + offset, bytes, Device{}, owner);
}

}  // namespace

void bind_pins(nb::module_& module) {
  module.def("pin", pin);
  module.def("map_again", map_again);
}

}  // namespace symfuse::python
