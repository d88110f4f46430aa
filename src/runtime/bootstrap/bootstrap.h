#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "base/function_ref.h"
#include "base/settings.h"
#include "runtime/error_record.h"

namespace symfuse::detail {

using AllGather = decltype(InitOptions::all_gather);

/// What carries a job's first all-gathers.
struct Medium {
  enum class Exposure {
    kOpen,       ///< Anyone may read and write it, as torchrun's store.
    kLaunchers,  ///< It is as private as the launcher's own connections.
    kEncrypted,  ///< Under the token, or on one host for one user.
  };

  Exposure exposure = Exposure::kOpen;
  /// The names or addresses at which PEs reach it, as far as they are known. They lie on the network that the user
  /// means.
  std::vector<std::string> hosts;
};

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

  Medium medium;

 private:
  int rank_;
  int size_;
};

/// The first that there is of: the caller's all-gather, a TCP rendezvous, and what the launcher offers.
std::unique_ptr<Bootstrap> make_bootstrap(const Identity& identity, const InitOptions& options);

}  // namespace symfuse::detail
