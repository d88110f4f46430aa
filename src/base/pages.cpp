#include "base/pages.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <vector>

#include "base/errors.h"
#include "base/resources.h"

namespace symfuse::detail {

void Unmap::operator()(std::byte* data) const { ::munmap(data, bytes); }

Pages::Pages(int64_t bytes, std::string_view purpose) : size_(bytes) {
  if (bytes == 0) return;
  const bool is_ample = is_memory_ample(bytes);
  if (!is_ample) check_memory(purpose, bytes);
  const bool huge = bytes >= kHugePage;
  const std::size_t mapped = bytes + (huge ? kHugePage : 0);  // Room to align; the spare part is never touched.
  void* start = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail_system(fmt::format("map {} bytes for {}", bytes, purpose));
  mapping_ = {static_cast<std::byte*>(start), Unmap{mapped}};
  data_ = mapping_.get();
  if (huge) {
    data_ = next_huge_page(data_);
    ::madvise(data_, bytes, MADV_HUGEPAGE);  // Only a hint: small pages work too.
  }
  if (is_ample) return;
  commit_memory(purpose, bytes, [&, page = ::getpagesize()](Range range) {
    for (int64_t offset = range.first; offset < range.end(); offset += page) data_[offset] = std::byte{0};
  });
}

void Pages::prefer_node(Range bytes, int node) const {
  // Cutting inside a huge page would break it up.
  const int64_t first = bytes.first / kHugePage * kHugePage;
  const int64_t end = bytes.end() >= size_ ? size_ : bytes.end() / kHugePage * kHugePage;
  std::vector<std::uint64_t> nodes(node / 64 + 2);
  nodes[node / 64] = std::uint64_t{1} << node % 64;
  if (end > first)
    ::syscall(SYS_mbind, data_ + first, end - first, MPOL_PREFERRED, nodes.data(), 64 * nodes.size(), MPOL_MF_MOVE);
}

void Pages::reserve(int64_t bytes, std::string_view purpose) {
  if (bytes <= size_) return;
  *this = {};
  *this = {bytes, purpose};
}

}  // namespace symfuse::detail
