#include "runtime/port.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/group.h"

namespace symfuse::detail {
namespace {

Address address_of(const Region& region) { return {region.segment, region.offset}; }
AtomicRequest request_of(const Port::Atomic& atomic) {
  return {atomic.op, atomic.width, atomic.value, atomic.expected};
}

}  // namespace

Port::Port(const Team& world) : world_(world), job_(Group::of(world).job()) {}

Region Port::region_of(const SymmetricSpan<std::byte>& array) const {
  const Heap& heap = Group::of(world_).heap();
  const Address address = heap.address_of(heap.locate(array));
  return {address.segment, address.offset, array.size(), array.data()};
}

std::uint64_t Port::atomic(const Region& word, const Atomic& request, int pe) const {
  const std::uint64_t before = job_.transport().atomic(pe, address_of(word), request_of(request));
  job_.check_usable();
  return before;
}

void Port::post_atomic(const Region& word, const Atomic& request, int pe) const {
  job_.transport().post_atomic(pe, address_of(word), request_of(request));
}

void Port::put_signal(const Region& dest, std::span<const std::byte> source, const Region& flag, std::uint64_t value,
                      SignalOp op, int pe) const {
  if (source.empty()) return job_.transport().signal(pe, address_of(flag), value, op);
  job_.transport().put_signal(pe, address_of(dest), source, address_of(flag), value, op);
}

bool Port::wait(FunctionRef<bool()> ready, Seconds timeout) const {
  return job_.wait(ready, {"wait", Group::of(world_).pes(), [&](int /*rank*/) { return !ready(); }, timeout});
}

void Port::await(std::string_view call, FunctionRef<bool()> ready, int pe) const {
  job_.await(ready, {call, {&pe, 1}, [&](int /*index*/) { return !ready(); }, Group::of(world_).patience()});
}

void Port::wake(int pe) const { job_.board().doorbell(pe).ring(); }

void Port::check_job() const {
  job_.check_usable();
  job_.check_presence({"the job has failed", Group::of(world_).pes(), [](int /*rank*/) { return true; }});
}

Team Port::form_team(std::span<const int> pes, const decltype(InitOptions::all_gather)& all_gather) const {
  const Group& world = Group::of(world_);
  Identity identity;
  identity.pe = static_cast<int>(std::find(pes.begin(), pes.end(), job_.pe()) - pes.begin());
  identity.pes = static_cast<int>(pes.size());
  const std::unique_ptr<Bootstrap> peers = make_bootstrap(identity, {.all_gather = all_gather});
  std::vector<int> ranks(pes.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  auto control =
      job_.make_segment(*peers, ranks, pes, Group::control_bytes(job_, identity.pes), "a team", Completion::kByReader);
  return Group::make_team(world.shared_job(), {pes.begin(), pes.end()}, std::move(control),
                          {world.workspace_limit(), world.timeout()}, false);
}

std::thread Port::start_thread(const char* name, std::function<void()> body) {
  return detail::start_thread(name, std::move(body));
}

}  // namespace symfuse::detail
