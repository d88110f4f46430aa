#include "ops/moe/exchange.h"

#include "base/tensors.h"
#include "kernels/cpu/isa.h"
#include "ops/moe/check.h"

namespace symfuse::detail {
namespace {

/// A thread gets at least this much, which takes longer than handing it over.
constexpr int64_t kTaskBytes = 64 * kKiB;

}  // namespace

void Exchange::send_tokens(int64_t round, const RoutingPlan& plan, const ConstTensorView& x, Encode encode) const {
  Transport& transport = call_.job().transport();
  const int me = call_.rank();
  const Address message = workspace_ + schedule_.message(round, me);
  for (int rank = 0; rank < call_.size(); ++rank) {
    const MessageHeader header{std::ssize(plan.routes(rank)), plan.first_row(rank)};
    transport.put(pe_of(rank), message, std::as_bytes(std::span(&header, 1)));
    if (header.routes > 0) transport.put(pe_of(rank), message + sizeof header, std::as_bytes(plan.routes(rank)));
  }
  const int64_t grain = kTaskBytes / (x.size(1) * size_of(x.dtype()));
  call_.job().pool().parallel_ranges(plan.tokens().count, grain, [&](Range tokens, std::byte* scratch) {
    const Traced traced(call_.job().trace(), Activity::kTransfer, "send tokens");
    for (int64_t token = tokens.first; token < tokens.end(); ++token) {
      if (plan.deliveries(token).empty()) continue;
      const std::span encoded = encode(row_of(x, plan.tokens().first + token), scratch);
      for (const auto [rank, position] : plan.deliveries(token)) {
        transport.put(pe_of(rank), workspace_ + schedule_.token(round, me, position), encoded);
      }
    }
  });
  call_.signal_all(Channel::kSent);
}

void Exchange::for_each_request(int64_t round, FunctionRef<void(const Request&)> visit) const {
  for (int rank = 0; rank < call_.size(); ++rank) {
    const auto* header = reinterpret_cast<const MessageHeader*>((workspace_ + schedule_.message(round, rank)).local());
    const auto* routes = reinterpret_cast<const Route*>(header + 1);
    for (int64_t i = 0; i < header->routes; ++i) {
      visit({rank, routes[i].local_expert, (workspace_ + schedule_.token(round, rank, routes[i].token)).local(),
             header->first_row + i});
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
