#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include <symfuse/symfuse.h>

namespace symfuse::llama {

/// `count` runs of `bytes`, which begin `stride` apart.
struct Runs {
  const std::byte* first;
  std::int64_t count;
  std::int64_t bytes;
  std::int64_t stride;
};

/// Carries slices from PE 0, which has all of something, to the workers that cannot read it themselves, each of
/// which gets its own slice in one piece. Only a few MiB are under way at a time.
class Courier {
 public:
  /// Where a PE's slice lies on PE 0. All PEs can tell its size, and only PE 0 its address.
  using SliceOf = std::function<Runs(int pe)>;

  /// Collective, like `hand_out`.
  explicit Courier(const Team& world);

  void hand_out(const SliceOf& slice_of, std::span<std::byte> own) const;

  /// Whether this PE can reach the memory of `pe` directly.
  bool is_neighbour(int pe) const { return world_.peer_pointer(parcel_, pe) != nullptr; }

 private:
  Team world_;
  Symmetric<std::byte> parcel_;
};

}  // namespace symfuse::llama
