#include "job/courier.h"

#include <algorithm>
#include <cstring>

namespace symfuse::llama {
namespace {

using std::int64_t;

constexpr int64_t kParcelBytes = 4 << 20;

int64_t parcel_bytes(int64_t total, int64_t offset) { return std::clamp<int64_t>(total - offset, 0, kParcelBytes); }

/// Copies the parcel that begins at `offset` together, and returns its size.
int64_t fill(std::byte* parcel, const Runs& runs, int64_t offset) {
  const int64_t size = parcel_bytes(runs.count * runs.bytes, offset);
  for (int64_t at = 0; at < size;) {
    const int64_t within = (offset + at) % runs.bytes;
    const int64_t bytes = std::min(runs.bytes - within, size - at);
    std::memcpy(parcel + at, runs.first + (offset + at) / runs.bytes * runs.stride + within, bytes);
    at += bytes;
  }
  return size;
}

}  // namespace

Courier::Courier(const Team& world)
    : world_(world), parcel_(world.alloc<std::byte>(world.size() > 1 ? kParcelBytes : 1)) {}

void Courier::hand_out(const SliceOf& slice_of, std::span<std::byte> own) const {
  int64_t longest = 0;
  for (int pe = 1; pe < world_.size(); ++pe) longest = std::max(longest, slice_of(pe).count * slice_of(pe).bytes);
  for (int64_t offset = 0; offset < longest; offset += kParcelBytes) {
    for (int pe = 1; pe < world_.size() && world_.pe() == 0; ++pe)
      world_.put(parcel_, std::span(parcel_.data(), fill(parcel_.data(), slice_of(pe), offset)), pe);
    world_.barrier();
    if (const int64_t bytes = parcel_bytes(std::ssize(own), offset)) std::memcpy(&own[offset], parcel_.data(), bytes);
    world_.barrier();  // The parcels are free again.
  }
}

}  // namespace symfuse::llama
