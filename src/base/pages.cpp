#include "base/pages.h"

#include <sys/mman.h>

#include "base/errors.h"
#include "base/resources.h"

namespace symfuse::detail {

void Unmap::operator()(std::byte* data) const { ::munmap(data, bytes); }

Pages::Pages(int64_t bytes, std::string_view purpose) : size_(bytes) {
  if (bytes == 0) return;
  check_memory(purpose, bytes);
  const bool huge = bytes >= kHugePage;
  const std::size_t mapped = bytes + (huge ? kHugePage : 0);  // Room to align; the spare part is never touched.
  void* start = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail_system(fmt::format("map {} bytes for {}", bytes, purpose));
  mapping_ = {static_cast<std::byte*>(start), Unmap{mapped}};
  data_ = mapping_.get();
  if (!huge) return;
  data_ = next_huge_page(data_);
  ::madvise(data_, bytes, MADV_HUGEPAGE);  // Only a hint: small pages work too.
}

void Pages::reserve(int64_t bytes, std::string_view purpose) {
  if (bytes <= size_) return;
  *this = {};
  *this = {bytes, purpose};
}

}  // namespace symfuse::detail
