#include "ops/moe/exchange.h"

#include <algorithm>
#include <numeric>

#include "base/tensors.h"
#include "kernels/cpu/isa.h"
#include "ops/moe/check.h"

namespace symfuse::detail {
namespace {

/// A thread gets at least this much, which takes longer than handing it over.
constexpr int64_t kTaskBytes = 64 * kKiB;

}  // namespace

void Exchange::send_tokens(int64_t round, const RoutingPlan& plan, const ConstTensorView& x, Encode encode) const {
  const int me = call_.rank();
  const int64_t stride = schedule_.row_bytes().token;
  const Address message = workspace_ + schedule_.message(round, me);
  const Address first_token = workspace_ + schedule_.token(round, me, 0);
  const auto routes_bytes = [&](int rank) {
    return int64_t{sizeof(MessageHeader)} + std::ssize(std::as_bytes(plan.routes(rank))) +
           std::ssize(std::as_bytes(plan.factors(rank)));
  };

  // A message is written in its place if that is mapped, and otherwise in a parcel, as [tokens] [header] [routes].
  Pages& parcel = parcels_.tokens[round % 2];
  if (!call_.group().is_mapped()) {
    parcel.reserve(schedule_.most_deliveries(me) * stride + schedule_.token(0, me, 0) - schedule_.message(0, me) +
                       2 * kCacheLine * call_.size(),
                   "the tokens on their way");
  }
  std::vector<std::byte*>& tokens_at = parcels_.first_token;
  tokens_at.resize(call_.size());
  std::byte* free = parcel.data();
  for (int rank = 0; rank < call_.size(); ++rank) {
    std::byte* header_at = mapped(rank, message);
    tokens_at[rank] = header_at != nullptr ? mapped(rank, first_token) : free;
    if (header_at == nullptr) {
      header_at = free + plan.tokens_for(rank) * stride;
      free = header_at + round_up(routes_bytes(rank), kCacheLine);
    }
    auto* const header = new (header_at) MessageHeader{std::ssize(plan.routes(rank)), plan.first_row(rank)};
    Route* const end =
        std::copy(plan.routes(rank).begin(), plan.routes(rank).end(), reinterpret_cast<Route*>(header + 1));
    std::copy(plan.factors(rank).begin(), plan.factors(rank).end(), reinterpret_cast<float*>(end));
  }

  const int64_t grain = kTaskBytes / (x.size(1) * size_of(x.dtype()));
  call_.job().pool().parallel_ranges(plan.tokens().count, grain, [&](Range tokens, std::byte* scratch) {
    const Traced traced(call_.job().trace(), Activity::kTransfer, "send tokens");
    for (int64_t token = tokens.first; token < tokens.end(); ++token) {
      if (plan.deliveries(token).empty()) continue;
      const std::span encoded = encode(row_of(x, plan.tokens().first + token), scratch);
      for (const auto [rank, position] : plan.deliveries(token)) {
        std::copy(encoded.begin(), encoded.end(), tokens_at[rank] + position * stride);
      }
    }
  });

  call_.send_to_all(Channel::kSent, message, [&](int rank) -> std::span<const std::byte> {
    if (mapped(rank, message) != nullptr) return {};
    const std::span tokens(tokens_at[rank], plan.tokens_for(rank) * stride);
    call_.send(rank, first_token, tokens);
    return {tokens.data() + tokens.size(), static_cast<std::size_t>(routes_bytes(rank))};
  });
}

void Exchange::return_results(int64_t round, std::span<const Origin> origins, int64_t most_rows,
                              FunctionRef<void(std::span<std::byte* const>)> compute) {
  std::vector<std::byte*>& places = parcels_.places;
  places.resize(std::max<std::size_t>(places.size(), most_rows));
  for (std::size_t i = 0; i < origins.size(); ++i) places[i] = mapped(origins[i].rank, result(round, origins[i].row));
  if (call_.group().is_mapped()) return compute(std::span(places).first(origins.size()));

  // A counting sort by rank gives each row its place in the parcel.
  const int64_t stride = schedule_.row_bytes().result;
  Pages& parcel = parcels_.results[turn_++ % 2];
  parcel.reserve(most_rows * stride, "the results on their way");
  std::vector<int64_t>& next = parcels_.counts;
  next.assign(call_.size() + 1, 0);
  for (std::size_t i = 0; i < origins.size(); ++i) next[origins[i].rank + 1] += places[i] == nullptr ? 1 : 0;
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<Origin>& sorted = parcels_.sorted;
  sorted.reserve(most_rows);
  sorted.resize(next.back());
  for (std::size_t i = 0; i < origins.size(); ++i) {
    if (places[i] != nullptr) continue;
    const int64_t index = next[origins[i].rank]++;
    sorted[index] = origins[i];
    places[i] = parcel.data() + index * stride;
  }
  compute(std::span(places).first(origins.size()));

  const Traced traced(call_.job().trace(), Activity::kTransfer, "return results");
  call_.finish_sends();  // The other parcel is free for the next call.
  for (int64_t first = 0, end = 0; first < std::ssize(sorted); first = end) {
    const Origin start = sorted[first];
    while (end < std::ssize(sorted) && sorted[end].rank == start.rank && sorted[end].row == start.row + end - first)
      ++end;
    call_.send(start.rank, result(round, start.row), std::span(parcel.data() + first * stride, (end - first) * stride));
  }
}

void Exchange::for_each_request(int64_t round, FunctionRef<void(const Request&)> visit) const {
  for (int rank = 0; rank < call_.size(); ++rank) {
    const auto* header = reinterpret_cast<const MessageHeader*>((workspace_ + schedule_.message(round, rank)).local());
    const auto* routes = reinterpret_cast<const Route*>(header + 1);
    const auto* factors = reinterpret_cast<const float*>(routes + header->routes);
    for (int64_t i = 0; i < header->routes; ++i) {
      visit({rank, routes[i].local_expert, (workspace_ + schedule_.token(round, rank, routes[i].token)).local(),
             header->first_row + i, schedule_.weighting() == Weighting::kInput ? factors[i] : 1});
    }
  }
}

void Exchange::combine(int64_t round, const RoutingPlan& plan, const TensorView& out,
                       const ConstTensorView& expert_weights) const {
  call_.await_all(Channel::kReturned);
  const FloatKernels& kernels = kernels_for(call_.job().kernels(), out.dtype());
  const int64_t slots = expert_weights.size(1);
  const int64_t grain = kTaskBytes / (out.size(1) * size_of(out.dtype()) * (slots + 1));
  call_.job().pool().parallel_ranges(plan.tokens().count, grain, [&](Range tokens, std::byte* scratch) {
    const Traced traced(call_.job().trace(), Activity::kCompute, "weighted sum");
    static_assert(kMaxSlots * (sizeof(std::byte*) + sizeof(float)) <= ThreadPool::kScratchBytes);
    auto* const rows = reinterpret_cast<const std::byte**>(scratch);
    auto* const weights = reinterpret_cast<float*>(rows + slots);
    for (int64_t index = tokens.first; index < tokens.end(); ++index) {
      const int64_t token = plan.tokens().first + index;
      int64_t terms = 0;
      for (int64_t slot = 0; slot < slots; ++slot) {
        const int64_t row = plan.rows(index)[slot];
        if (row == RoutingPlan::kNoRow) continue;
        rows[terms] = result(round, row).local();
        weights[terms++] =
            load_float(row_of(expert_weights, token), expert_weights.dtype(), slot * expert_weights.stride(1));
      }
      kernels.weighted_sum(row_of(out, token), rows, weights, terms, out.size(1));
    }
  });
}

}  // namespace symfuse::detail
