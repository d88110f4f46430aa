#include "job/courier.h"

#include <algorithm>
#include <cstring>

namespace symfuse::llama {
namespace {

using std::int64_t;

constexpr int64_t kParcelBytes = 4 << 20;

int64_t parcel_bytes(int64_t total, int64_t offset) { return std::clamp<int64_t>(total - offset, 0, kParcelBytes); }

/// Calls `visit(place, at, bytes)` for the pieces of the parcel that begins at `offset`, and returns its size.
template <class Visit>
int64_t for_each_piece(const Runs& runs, int64_t offset, Visit visit) {
  const int64_t size = parcel_bytes(runs.count * runs.bytes, offset);
  for (int64_t at = 0; at < size;) {
    const int64_t within = (offset + at) % runs.bytes;
    const int64_t bytes = std::min(runs.bytes - within, size - at);
    visit(runs.first + (offset + at) / runs.bytes * runs.stride + within, at, bytes);
    at += bytes;
  }
  return size;
}

}  // namespace

Courier::Courier(const Team& world)
    : world_(world), parcel_(world.alloc<std::byte>(world.size() > 1 ? kParcelBytes : 1)) {}

void Courier::for_each_parcel(const SliceOf& slice_of, const std::function<void(int64_t)>& step) const {
  int64_t longest = 0;
  for (int pe = 1; pe < world_.size(); ++pe) longest = std::max(longest, slice_of(pe).count * slice_of(pe).bytes);
  for (int64_t offset = 0; offset < longest; offset += kParcelBytes) {
    step(offset);
    world_.barrier();  // The parcels are free again.
  }
}

void Courier::hand_out(const SliceOf& slice_of, std::span<std::byte> own) const {
  for_each_parcel(slice_of, [&](int64_t offset) {
    const auto fill = [&](const std::byte* place, int64_t at, int64_t bytes) {
      std::memcpy(parcel_.data() + at, place, bytes);
    };
    for (int pe = 1; pe < world_.size() && world_.pe() == 0; ++pe)
      world_.put(parcel_, std::span(parcel_.data(), for_each_piece(slice_of(pe), offset, fill)), pe);
    world_.barrier();
    if (const int64_t bytes = parcel_bytes(std::ssize(own), offset)) std::memcpy(&own[offset], parcel_.data(), bytes);
  });
}

void Courier::collect(const SliceOf& slice_of, std::span<const std::byte> own) const {
  for_each_parcel(slice_of, [&](int64_t offset) {
    if (const int64_t bytes = parcel_bytes(std::ssize(own), offset)) std::memcpy(parcel_.data(), &own[offset], bytes);
    world_.barrier();
    for (int pe = 1; pe < world_.size() && world_.pe() == 0; ++pe) {
      const Runs runs = slice_of(pe);
      world_.get(std::span(parcel_.data(), parcel_bytes(runs.count * runs.bytes, offset)), parcel_, pe);
      for_each_piece(runs, offset, [&](std::byte* place, int64_t at, int64_t bytes) {
        std::memcpy(place, parcel_.data() + at, bytes);
      });
    }
  });
}

}  // namespace symfuse::llama
