#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "base/function_ref.h"
#include "base/settings.h"
#include "symfuse/error.h"

namespace symfuse::detail {

/// All that PEs need of each other before they share memory: an all-gather of bytes.
class Bootstrap {
 public:
  Bootstrap(int rank, int size) : rank_(rank), size_(size) {}
  Bootstrap(const Bootstrap&) = delete;
  Bootstrap& operator=(const Bootstrap&) = delete;
  virtual ~Bootstrap() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Fills `all` with each participant's `mine`, which have one size, in rank order.
  virtual void all_gather_bytes(std::span<std::byte> all, std::span<const std::byte> mine) = 0;

  /// Runs `step`. If it throws on any participant, all of them throw the error of the lowest.
  virtual void together(FunctionRef<void()> step);

  template <class T>
  std::vector<T> all_gather(const T& mine) {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> all(size_);
    all_gather_bytes(std::as_writable_bytes(std::span(all)), std::as_bytes(std::span(&mine, 1)));
    return all;
  }

 private:
  int rank_;
  int size_;
};

/// An `Error` as plain bytes, for another process to throw. All zeros is no error.
struct ErrorRecord {
  ErrorRecord() = default;
  explicit ErrorRecord(const Error& error);

  explicit operator bool() const { return code != 0; }
  Error to_error() const;

  int code = 0;
  int pe = 0;  ///< -1 if no PE is at fault.
  char message[760] = {};
};

/// `error`, which arose on `pe`, as its peers should see it: "call: PE 1: what went wrong".
Error attribute(const Error& error, std::string_view call, int pe);

/// "PE 1", or "PEs 1, 2 and 5". A long list is cut short.
std::string name_pes(const std::vector<int>& pes);

/// The caller's all-gather if `options` has one, else the TCP rendezvous, or nothing for a lone PE.
std::unique_ptr<Bootstrap> make_bootstrap(const Identity& identity, const InitOptions& options);

}  // namespace symfuse::detail
