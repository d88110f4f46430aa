#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "base/arithmetic.h"

namespace symfuse::detail {

inline constexpr int64_t kHugePage = 2 * kMiB;

inline std::byte* next_huge_page(std::byte* pointer) {
  return pointer + -reinterpret_cast<std::uintptr_t>(pointer) % kHugePage;
}

struct Unmap {
  std::size_t bytes;
  void operator()(std::byte* data) const;
};

/// Zeroed private memory, on huge pages where the kernel grants them. A page lands on the NUMA node of the thread that
/// first writes it. If memory is short, all are written at once, so that running out is an error here and no signal
/// later.
class Pages {
 public:
  Pages() = default;
  /// `purpose` names the memory if there is not enough of it.
  Pages(int64_t bytes, std::string_view purpose);

  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }

  /// Asks that the pages of `bytes` land on NUMA node `node`, whoever writes them first. It is only a hint.
  void prefer_node(Range bytes, int node) const;

  /// Makes room for `bytes`. Growing loses the contents.
  void reserve(int64_t bytes, std::string_view purpose);

 private:
  std::unique_ptr<std::byte, Unmap> mapping_;
  std::byte* data_ = nullptr;
  int64_t size_ = 0;
};

}  // namespace symfuse::detail
