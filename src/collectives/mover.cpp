#include "collectives/mover.h"

#include <algorithm>
#include <functional>

#include "runtime/gpu/devices.h"

namespace symfuse::detail {
namespace {

struct ReducedShare {
  Pages memory;
};

}  // namespace

std::span<const std::byte> Mover::input(std::string_view name, const ConstTensorView& view) const {
  const std::span bytes = flat_input(name, view);
  if (view.device() != Device{} || device_ != Device{}) check_resident(name, view, device_);
  return bytes;
}

std::span<std::byte> Mover::output(const TensorView& out, DType type) const {
  const ConstTensorView readable = out;
  check_dtype("out", readable, type);
  return {static_cast<std::byte*>(out.data()), input("out", readable).size()};
}

void Mover::offer(Signature& opening, const Offer& offer) {
  const std::span input = offer.input;
  const std::less before;
  const bool overlaps = before(input.data(), offer.out.data() + offer.out.size()) &&
                        before(offer.out.data(), input.data() + input.size());
  offer_first(opening, offer, overlaps && !offer.in_place);
}

void Mover::reduce_shares(std::span<std::byte> out, DType type, ReduceOp op) {
  const Shares shares(std::ssize(out), call_.size());
  const std::span mine = out.subspan(shares[call_.rank()].first, shares[call_.rank()].count);
  reduce({shares, shares.longest, false}, mine, type, op);
  offer_next(mine);
  const auto to_all = [&](int source, int /*reader*/) { return Range{0, shares[source].count}; };
  copy({to_all, shares.longest, true}, out, [&](int source) { return shares[source].first; });
}

void Mover::broadcast_in_shares(std::span<std::byte> data, int root) {
  const int64_t longest = ceil_div(std::ssize(data), call_.size() - 1);
  const auto share = [&](int rank) {
    return rank == root ? Range{} : Range{0, std::ssize(data)}.part((rank < root ? rank : rank - 1) * longest, longest);
  };
  const Range mine = share(call_.rank());
  const auto from_root = [&](int source, int reader) { return source == root ? share(reader) : Range{}; };
  copy({from_root, longest, false}, data, [&](int /*source*/) { return mine.first; });
  offer_next(data.subspan(mine.first, mine.count));
  const auto from_each = [&](int source, int reader) { return Range{0, reader == root ? 0 : share(source).count}; };
  copy({from_each, longest, false}, data, [&](int source) { return share(source).first; });
}

void Mover::reduce_in_shares(int64_t bytes, std::span<std::byte> out, int root, DType type, ReduceOp op) {
  const Shares shares(bytes, call_.size());
  Pages& memory = call_.state<ReducedShare>().memory;
  memory.reserve(shares.longest, "a share of a reduction");
  const std::span mine(memory.data(), shares[call_.rank()].count);
  reduce({shares, shares.longest, false}, mine, type, op);
  offer_next(mine);
  const auto to_root = [&](int source, int reader) { return Range{0, reader == root ? shares[source].count : 0}; };
  copy({to_root, shares.longest, false}, out, [&](int source) { return shares[source].first; });
}

}  // namespace symfuse::detail
