#pragma once

#include <map>
#include <memory>

#include "job/plan.h"

namespace symfuse::llama {

/// Where the page begins that holds `address`.
Address page_of(Address address);

/// Zeros that take memory only where they are written.
class Mapping {
 public:
  /// If not `is_open`, no page may be touched before `open` has named it.
  explicit Mapping(int64_t bytes, bool is_open = true);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  Span span() const { return {reinterpret_cast<Address>(data_), bytes_}; }

  static void open(Span part);
  /// Gives the pages that lie within `part` back to the system, unless they are locked. Returns those that went.
  static Span release(Span part);
  /// Does so, and sets the rest of `part` to zero too.
  static void zero(Span part);

 private:
  std::byte* data_;
  int64_t bytes_;
};

/// A worker's copies of PE 0's memory.
class Mirrors {
 public:
  /// Of a tensor that outlasts a graph. The first call makes it.
  const Mapping& of(Span tensor);
  void drop_within(Span buffer);
  /// The place in one of those.
  std::byte* at(Address address) const;

  /// Of a plan's scratch memory. Plans with the same share it.
  std::shared_ptr<const Mapping> scratch(Span span);

 private:
  std::map<Address, Mapping> tensors_;
  std::map<Span, std::weak_ptr<const Mapping>> scratch_;
};

}  // namespace symfuse::llama
