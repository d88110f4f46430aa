#include "ops/moe/exchange.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/handover.h"
#include "base/tensors.h"
#include "kernels/cpu/isa.h"
#include "ops/moe/check.h"

namespace symfuse::detail {
namespace {

/// A thread gets at least this much, which takes longer than handing it over.
constexpr int64_t kTaskBytes = 32 * kKiB;

int64_t routes_bytes(const RoutingPlan& plan, int group) {
  return int64_t{sizeof(MessageHeader)} + std::ssize(std::as_bytes(plan.routes(group))) +
         std::ssize(std::as_bytes(plan.factors(group)));
}

}  // namespace

Exchange::Exchange(Collective& call, const Schedule& schedule, Address workspace)
    : call_(call), schedule_(schedule), workspace_(workspace), rail_(Circle::rail(call, schedule.terms().group_size)) {
  // All PEs reserve the same, so that they can agree on a shortage.
  const int64_t bytes = schedule.bounds().kept_bytes;
  const auto reserve = [&] { memory_.kept.reserve(bytes, "the results of a PE's own experts"); };
  if (bytes > std::max(memory_.agreed_bytes, 4 * kMiB)) {
    memory_.agreed_bytes = 0;
    call.together(reserve);
    memory_.agreed_bytes = bytes;
  }
  reserve();
}

/// A message is written in its place if that is mapped, and otherwise in a parcel, as [tokens] [header] [routes].
void Exchange::write_routes(int64_t round, const RoutingPlan& plan) const {
  Pages& parcel = memory_.tokens[schedule_.pipeline().buffer_of(round)];
  if (!call_.group().is_mapped()) parcel.reserve(schedule_.bounds().sent_bytes, "the tokens on their way");
  std::byte* free = parcel.data();
  memory_.first_token.resize(rail_.size());
  rail_.for_each_other([&](int group) {
    std::byte* header_at = rail_.mapped(group, workspace_ + schedule_.message(round, group, me_));
    memory_.first_token[group] =
        header_at != nullptr ? rail_.mapped(group, workspace_ + schedule_.token(round, group, me_, 0)) : free;
    if (header_at == nullptr) {
      header_at = free + plan.tokens_for(group) * schedule_.terms().token_bytes;
      free = header_at + round_up(routes_bytes(plan, group), kCacheLine);
    }
    auto* const header = new (header_at) MessageHeader{std::ssize(plan.routes(group)), plan.first_row(group)};
    Route* const end = std::ranges::copy(plan.routes(group), reinterpret_cast<Route*>(header + 1)).out;
    std::ranges::copy(plan.factors(group), reinterpret_cast<float*>(end));
  });
}

void Exchange::send_tokens(int64_t round, const RoutingPlan& plan, TokenAt token_at, int64_t bytes) const {
  if (rail_.size() == 1 || !schedule_.is_source(me_)) return;
  write_routes(round, plan);
  const int64_t stride = schedule_.terms().token_bytes;
  call_.job().pool().parallel_ranges(
      plan.tokens().count, kTaskBytes / bytes, [&](Range tokens, std::byte* /*scratch*/) {
        const Traced traced(call_.tracer(), Activity::kTransfer, "send tokens");
        for (int64_t token = tokens.first; token < tokens.end(); ++token) {
          for (const auto [group, position] : plan.deliveries(token)) {
            if (group != me_)
              std::memcpy(memory_.first_token[group] + position * stride, token_at(plan.tokens().first + token), bytes);
          }
        }
      });
  rail_.for_each_other([&](int group) {
    const Address message = workspace_ + schedule_.message(round, group, me_);
    if (rail_.mapped(group, message) != nullptr) return rail_.signal(Channel::kSent, group);
    const std::span tokens(memory_.first_token[group], plan.tokens_for(group) * stride);
    rail_.send(group, workspace_ + schedule_.token(round, group, me_, 0), tokens);
    rail_.signal(Channel::kSent, group, message, std::span(tokens.data() + tokens.size(), routes_bytes(plan, group)));
  });
}

void Exchange::await_tokens() const {
  rail_.await(Channel::kSent, [&](int group) { return schedule_.is_source(group); });
}

void Exchange::for_each_request(int64_t round, const RoutingPlan& plan, TokenAt token_at, Visit visit) const {
  const bool has_factors = schedule_.terms().weighting == Weighting::kInput;
  for (int source = 0; source < rail_.size(); ++source) {
    if (source == me_) for_each_request_in(plan, token_at, visit);
    if (source == me_ || !schedule_.is_source(source)) continue;
    const std::byte* const message = (workspace_ + schedule_.message(round, me_, source)).local();
    const std::byte* const tokens = (workspace_ + schedule_.token(round, me_, source, 0)).local();
    const auto* header = reinterpret_cast<const MessageHeader*>(message);
    const auto* routes = reinterpret_cast<const Route*>(header + 1);
    const auto* factors = reinterpret_cast<const float*>(routes + header->routes);
    for (int64_t i = 0; i < header->routes; ++i) {
      visit({{source, header->first_row + i},
             routes[i].local_expert,
             tokens + routes[i].token * schedule_.terms().token_bytes,
             has_factors ? factors[i] : 1});
    }
  }
}

void Exchange::hand_back_requests(int64_t round) const {
  if (!stores_to_read_lines_are_slow()) return;
  rail_.for_each_other([&](int source) {
    const Address message = workspace_ + schedule_.message(round, me_, source);
    if (!schedule_.is_source(source) || rail_.mapped(source, message) == nullptr) return;
    const auto* header = reinterpret_cast<const MessageHeader*>(message.local());
    const std::span routes(reinterpret_cast<const Route*>(header + 1), header->routes);
    const int64_t tokens = routes.empty() ? 0 : std::ranges::max(routes, {}, &Route::token).token + 1;
    const int64_t stride = schedule_.terms().token_bytes;
    call_.job().pool().parallel_ranges(tokens, 8 * kTaskBytes / stride, [&](Range some, std::byte* /*scratch*/) {
      hand_back((workspace_ + schedule_.token(round, me_, source, some.first)).local(), some.count * stride);
    });
  });
}

void Exchange::for_each_request_in(const RoutingPlan& plan, TokenAt token_at, Visit visit) const {
  const std::span routes = plan.routes(me_);
  const std::span factors = plan.factors(me_);
  const int64_t first = plan.first_row(me_);
  for (int64_t i = 0; i < std::ssize(routes); ++i) {
    visit({{plan.source(), plan.source() == me_ ? i : first + i},
           routes[i].local_expert,
           token_at(plan.tokens().first + plan.token_of(first + i)),
           factors.empty() ? 1 : factors[i]});
  }
}

void Exchange::return_results(int64_t round, std::span<const Origin> origins, int64_t most_rows,
                              FunctionRef<void(std::span<std::byte* const>)> compute) {
  std::vector<std::byte*>& places = memory_.places;
  places.resize(std::max<std::size_t>(places.size(), most_rows));
  for (std::size_t i = 0; i < origins.size(); ++i) {
    const Origin origin = origins[i];
    places[i] = origin.group == me_ ? kept(origin.row) : rail_.mapped(origin.group, result(round, origin));
  }
  if (call_.group().is_mapped() || rail_.size() == 1) return compute(std::span(places).first(origins.size()));

  // A counting sort by group gives each row its place in the parcel.
  const int64_t stride = schedule_.terms().result_bytes;
  for (Pages& each : memory_.results) each.reserve(most_rows * stride, "the results on their way");
  const Pages& parcel = memory_.results[turn_++ % 2];
  std::vector<int64_t>& next = memory_.counts;
  next.assign(rail_.size() + 1, 0);
  for (std::size_t i = 0; i < origins.size(); ++i) next[origins[i].group + 1] += places[i] == nullptr ? 1 : 0;
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<Origin>& sorted = memory_.sorted;
  sorted.reserve(most_rows);
  sorted.resize(next.back());
  for (std::size_t i = 0; i < origins.size(); ++i) {
    if (places[i] != nullptr) continue;
    const int64_t index = next[origins[i].group]++;
    sorted[index] = origins[i];
    places[i] = parcel.data() + index * stride;
  }
  compute(std::span(places).first(origins.size()));

  const Traced traced(call_.tracer(), Activity::kTransfer, "return results");
  call_.finish_sends();  // The other parcel is free for the next call.
  for (int64_t first = 0, end = 0; first < std::ssize(sorted); first = end) {
    const Origin start = sorted[first];
    while (end < std::ssize(sorted) && sorted[end].group == start.group && sorted[end].row == start.row + end - first)
      ++end;
    rail_.send(start.group, result(round, start), std::span(parcel.data() + first * stride, (end - first) * stride));
  }
}

void Exchange::signal_results() const {
  rail_.for_each_other([&](int group) {
    if (schedule_.is_source(group)) rail_.signal(Channel::kReturned, group);
  });
}

void Exchange::combine(int64_t round, const RoutingPlan& plan, DType result_type, const TensorView& out,
                       const ConstTensorView& weights) const {
  if (!schedule_.is_source(me_)) return;
  rail_.await(Channel::kReturned);
  const FloatKernels& kernels = kernels_for(call_.job().kernels(), out.dtype());
  const auto weighted_sum = result_type == DType::kFloat32 ? kernels.weighted_sum_of_floats : kernels.weighted_sum;
  const int64_t slots = weights.size(1);
  const int64_t size = size_of(result_type);
  const int64_t returned = plan.first_row(me_);
  const auto add_up = [&](Range tokens, Range columns, std::byte* scratch) {
    const Traced traced(call_.tracer(), Activity::kCompute, "weighted sum");
    static_assert(kMaxSlots * (sizeof(std::byte*) + sizeof(float)) <= ThreadPool::kScratchBytes);
    auto* const rows = reinterpret_cast<const std::byte**>(scratch);
    auto* const factors = reinterpret_cast<float*>(rows + slots);
    for (int64_t token = tokens.first; token < tokens.end(); ++token) {
      int64_t terms = 0;
      for (int64_t slot = 0; slot < slots; ++slot) {
        const int64_t row = plan.rows(token)[slot];
        if (row == RoutingPlan::kNoRow) continue;
        rows[terms] =
            (row < returned ? result(round, {me_, row}).local() : kept(row - returned)) + columns.first * size;
        factors[terms++] = expert_weight(weights, token, slot);
      }
      weighted_sum(row_of(out, token) + columns.first * size_of(out.dtype()), rows, factors, terms, columns.count);
      for (const int64_t row : plan.rows(token)) {
        if (row != RoutingPlan::kNoRow && row < returned)
          hand_back(result(round, {me_, row}).local() + columns.first * size, columns.count * size);
      }
    }
  };
  call_.job().pool().parallel_tiles(out.size(0), out.size(1), kTaskBytes / (size * (slots + 1)), add_up);
}

bool Exchange::awaits(int rank, int64_t round) const {
  return schedule_.is_source(me_) && rail_.contains(rank) &&
         call_.signals_from(Channel::kReturned, rank) < schedule_.rounds() - round;
}

}  // namespace symfuse::detail
