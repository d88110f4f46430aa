#include "job/bound_plan.h"

#include <algorithm>

#include <symfuse/lockstep.h>

#include "job/arrays.h"

namespace symfuse::llama {
namespace {

template <class... Cases>
struct OneOf : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
OneOf(Cases...) -> OneOf<Cases...>;

}  // namespace

BoundPlan::BoundPlan(Plan plan, Team world, Mirrors& mirrors, NodeKernels* kernels)
    : plan_(std::move(plan)), world_(std::move(world)), mirrors_(mirrors), graphs_(plan_.steps.size()) {
  for (std::size_t i = 0; i < plan_.scratch.size() && !leads(); ++i)
    scratch_.push_back(mirrors.scratch(plan_.scratch[i]));
  for (Span& input : plan_.inputs) bind(input.first);
  for (std::size_t i = 0; i < plan_.steps.size(); ++i) {
    if (const auto* const compute = std::get_if<Compute>(&plan_.steps[i])) graphs_[i] = prepare(*compute, kernels);
    bind_step(plan_.steps[i]);
  }
}

void BoundPlan::bind(Address& address) const {
  if (leads() || address == 0) return;
  const auto span = std::ranges::find_if(plan_.scratch, [&](Span each) { return each.contains(address); });
  address = span != plan_.scratch.end() ? scratch_[span - plan_.scratch.begin()]->span().first + (address - span->first)
                                        : reinterpret_cast<Address>(mirrors_.at(address));
}

void BoundPlan::bind(Queries& queries) const {
  for (Array* const array : {&queries.q, &queries.sinks, &queries.mask}) bind(*array);
  bind(queries.out);
}

/// Where PE 0 holds the rows, a worker touches none of the tensors.
void BoundPlan::bind_step(Step& step) {
  const auto all = [&](auto&... places) { (bind(places), ...); };
  std::visit(
      OneOf{[](Compute& /*each*/) {}, [&](Spread& each) { all(each.tensor.first); },
            [&](Multiply& each) {
              if (each.holder == Holder::kLeader) return;
              bind(each.x);
              for (Address& out : each.outs) bind(out);
            },
            [&](Forward& each) {
              if (each.holder != Holder::kLeader) all(each.x, each.ids, each.weights, each.out);
            },
            [&](MultiplyHeads& each) { all(each.x, each.out); },
            [&](MultiplyRouted& each) { all(each.x, each.ids, each.out); }, [&](Store& each) { all(each.k, each.v); },
            [&](Attend& each) { all(each.queries); }, [&](AttendArrays& each) { all(each.queries, each.k, each.v); },
            [&](PickStates& each) {
              if (each.holder != Holder::kLeader) all(each.states.first, each.sources);
            },
            [&](Recur& each) {
              if (each.holder == Holder::kLeader) return;
              all(each.states.first, each.out);
              for (Array& input : each.inputs) bind(input);
            }},
      step);
}

std::function<void()> BoundPlan::prepare(const Compute& step, NodeKernels* kernels) {
  if (step.on_leader && !leads()) return [] {};
  const std::span nodes = std::span(plan_.nodes).subspan(step.first_node, step.nodes);
  const RowRange own = share_of(plan_.tokens, world_.size(), world_.pe());
  for (const Node& node : nodes) {
    for (auto& [array, type, axis, is_window] :
         std::span(plan_.operands).subspan(node.first_operand, 1 + node.sources)) {
      bind(array);
      if (axis < 0) continue;
      const int64_t in_a_token = is_window ? 1 : array.sizes[axis] / plan_.tokens;
      array.data += own.first * in_a_token * array.strides[axis];
      if (!is_window) array.sizes[axis] = own.count * in_a_token;
    }
  }
  return kernels->prepare(nodes, plan_.operands, step.is_worth_threads);
}

void BoundPlan::take_inputs(Attachment& attachment) const {
  for (const Span& input : plan_.inputs) {
    const std::span<const std::byte> bytes = attachment.take_bytes();
    if (!leads()) std::ranges::copy(bytes, reinterpret_cast<std::byte*>(input.first));
  }
}

void BoundPlan::replay(Products& products, Caches& caches, Recurrence& recurrence) const {
  const auto spread = [&](const Spread& step) {
    void* const data = reinterpret_cast<void*>(step.tensor.first);
    if (step.from == Holder::kLeader) return world_.broadcast({data, DType::kUInt8, {step.tensor.bytes}}, 0);
    gather_in_place(world_, data, step.tensor.bytes / plan_.tokens,
                    [&](int pe) { return share_of(plan_.tokens, world_.size(), pe).count; });
  };
  const Lockstep lockstep(world_);
  for (std::size_t i = 0; i < plan_.steps.size(); ++i) {
    std::visit(
        OneOf{[&](const Compute& /*step*/) { graphs_[i](); }, spread,
              [&](const Multiply& step) { products.run(step, plan_.tokens); },
              [&](const Forward& step) { products.run(step, plan_.tokens); },
              [&](const MultiplyHeads& step) { products.run(step); },
              [&](const MultiplyRouted& step) { products.run(step); },
              [&](const PickStates& step) { recurrence.run(step); }, [&](const Recur& step) { recurrence.run(step); },
              [&](const auto& attention) { caches.run(attention); }},
        plan_.steps[i]);
  }
}

}  // namespace symfuse::llama
