#include "job/mirrors.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include <fmt/core.h>

namespace symfuse::llama {
namespace {

[[noreturn]] void fail_to_map(int64_t bytes) {
  throw std::system_error(errno, std::generic_category(), fmt::format("cannot map {} MiB", bytes >> 20));
}

}  // namespace

Address page_of(Address address) { return address & -static_cast<Address>(::getpagesize()); }

Mapping::Mapping(int64_t bytes, bool is_open)
    : data_(static_cast<std::byte*>(::mmap(nullptr, bytes, is_open ? PROT_READ | PROT_WRITE : PROT_NONE,
                                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))),
      bytes_(bytes) {
  if (data_ == MAP_FAILED) fail_to_map(bytes);
}

Mapping::~Mapping() { ::munmap(data_, bytes_); }

void Mapping::open(Span part) {
  const Address first = page_of(part.first);
  if (::mprotect(reinterpret_cast<void*>(first), part.end() - first, PROT_READ | PROT_WRITE) != 0)
    fail_to_map(part.bytes);
}

Span Mapping::release(Span part) {
  const Address first = page_of(part.first + ::getpagesize() - 1);
  const Address end = page_of(part.end());
  if (first >= end || ::madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED) != 0)
    return {part.first, 0};
  return {first, static_cast<int64_t>(end - first)};
}

void Mapping::zero(Span part) {
  const Span released = release(part);
  std::memset(reinterpret_cast<void*>(part.first), 0, released.first - part.first);
  std::memset(reinterpret_cast<void*>(released.end()), 0, part.end() - released.end());
}

const Mapping& Mirrors::of(Span tensor) { return tensors_.try_emplace(tensor.first, tensor.bytes).first->second; }

void Mirrors::drop_within(Span buffer) {
  tensors_.erase(tensors_.lower_bound(buffer.first), tensors_.lower_bound(buffer.end()));
}

std::byte* Mirrors::at(Address address) const {
  if (auto next = tensors_.upper_bound(address); next != tensors_.begin()) {
    const auto& [first, mirror] = *--next;
    if (Span{first, mirror.span().bytes}.contains(address)) return mirror.data() + (address - first);
  }
  throw std::logic_error("a plan names memory that this PE has no mirror of");
}

std::shared_ptr<const Mapping> Mirrors::scratch(Span span) {
  std::erase_if(scratch_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<const Mapping> mapping = scratch_[span].lock();
  if (!mapping) scratch_[span] = mapping = std::make_shared<const Mapping>(span.bytes);
  return mapping;
}

}  // namespace symfuse::llama
