#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <vector>

namespace symfuse::llama {

/// Lists that go with an order. They are read in the order in which they were put.
class Attachment {
 public:
  template <class... Lists>
  Attachment& put(const Lists&... lists) {
    (put_bytes(std::as_bytes(std::span(lists))), ...);
    return *this;
  }

  template <class... T>
  void take(std::vector<T>&... lists) {
    (take_list(lists), ...);
  }

  /// The next list, where it lies. It may not be aligned.
  std::span<const std::byte> take_bytes() {
    std::size_t size = 0;
    std::memcpy(&size, next(sizeof size).data(), sizeof size);
    return next(size);
  }

  /// Makes it empty, or gives it room for what arrives.
  void reset(std::size_t size = 0) {
    bytes_.resize(size);
    taken_ = 0;
  }
  std::span<std::byte> bytes() { return bytes_; }

 private:
  void put_bytes(std::span<const std::byte> list) {
    const std::size_t size = list.size();
    for (const std::span<const std::byte> part : {std::span<const std::byte>(std::as_bytes(std::span(&size, 1))), list})
      bytes_.insert(bytes_.end(), part.begin(), part.end());
  }

  template <class T>
  void take_list(std::vector<T>& list) {
    static_assert(std::is_trivially_copyable_v<T>);
    const std::span<const std::byte> bytes = take_bytes();
    list.resize(bytes.size() / sizeof(T));
    if (!list.empty()) std::memcpy(static_cast<void*>(list.data()), bytes.data(), list.size() * sizeof(T));
  }

  std::span<const std::byte> next(std::size_t size) {
    if (size > bytes_.size() - taken_) throw std::runtime_error("an order from PE 0 is cut short");
    taken_ += size;
    return std::span(bytes_).subspan(taken_ - size, size);
  }

  std::vector<std::byte> bytes_;
  std::size_t taken_ = 0;
};

}  // namespace symfuse::llama
