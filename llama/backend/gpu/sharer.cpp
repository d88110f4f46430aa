#include "backend/gpu/sharer.h"

#include <algorithm>

#include <fmt/core.h>

#include "backend/gpu/load.h"
#include "backend/gpu/stopwatch.h"
#include "backend/tensors.h"
#include "job/arrays.h"
#include "job/start.h"

namespace symfuse::llama {
namespace {

/// llama.cpp's GPUs offload from this many tokens on. It is for those that do not say.
constexpr int64_t kLeastTokensForExperts = 32;
/// A desktop's cores multiply about this many rows in the time that it takes to unpack a matrix and send it.
constexpr int64_t kLeastRowsForDense = 128;

/// A trial gives the GPU a small share, to measure it. Two come first, and another after a long time without sharing.
constexpr double kShareOfATrial = 1.0 / 16;
constexpr std::size_t kFirstTrials = 2;
constexpr int kBlocksBetweenTrials = 500;

/// The routes of a round, as a `MoeLayer` takes them.
struct Round {
  /// With `all_tokens` there is a row for each token of the batch, and otherwise for those that the experts have.
  Round(const MoeBlock& block, Experts experts, bool all_tokens) {
    std::vector<int64_t> used(block.out->ne[1]);
    for (const Expert& expert : experts) {
      for (const Expert::Slot& slot : expert.slots) ++used[slot.token];
    }
    std::vector<int64_t> next(used.size());
    for (int64_t token = 0; token < std::ssize(used); ++token) {
      next[token] = std::ssize(tokens) * block.slots;
      if (all_tokens || used[token] > 0) tokens.push_back(token);
    }
    ids.assign(tokens.size() * block.slots, -1);
    weights.resize(ids.size());
    for (const Expert& expert : experts) {
      for (const auto [token, weight] : expert.slots) {
        ids[next[token]] = expert.id;
        weights[next[token]++] = weight;
      }
    }
  }

  std::vector<int64_t> tokens;
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
};

template <class Step>
void for_each_row(const Leader& leader, int64_t rows, Step step) {
#pragma omp parallel for num_threads(leader.threads())
  for (int64_t row = 0; row < rows; ++row) step(row);
}

}  // namespace

bool Sharer::hands_over(const ggml_tensor& product) const {
  return product.op == GGML_OP_MUL_MAT && ggml_nrows(&product) >= kLeastRowsForDense &&
         job_plan().pes == job_plan().local_pes && ggml_backend_dev_offload_op(gpu_, &product) &&
         ggml_backend_dev_supports_op(gpu_, &product);
}

bool Sharer::can_share(const MoeBlock& block, const ggml_tensor& product) const {
  const bool is_long = share_ ? block.out->ne[1] >= kLeastTokensForExperts : ggml_backend_dev_offload_op(gpu_, &product);
  return is_long && feeder_ && Feeder::can_multiply(gpu_, block);
}

const ggml_tensor* Sharer::x_on_gpu(const MoeBlock& block, const Arrivals& arrivals) const {
  const ggml_tensor* const x = arrivals.original_of(*block.x);
  return x != nullptr && ggml_backend_buffer_get_type(x->buffer) == ggml_backend_dev_buffer_type(gpu_) ? x : nullptr;
}

Schedule Sharer::schedule(Experts experts, const Sizes& sizes, bool gpu_has_tokens) {
  if (share_) return schedule_for_share(experts, sizes, *share_);
  if (rates_.link.samples() < kFirstTrials || ++blocks_since_sharing_ > kBlocksBetweenTrials)
    return schedule_for_share(experts, sizes, kShareOfATrial);
  return fastest_schedule(experts, sizes, rates_, gpu_has_tokens);
}

void Sharer::run(Leader& leader, const MoeBlock& block, Arrivals& arrivals, const std::function<void()>& on_pes_alone) {
  const bool gpu_has_tokens = x_on_gpu(block, arrivals) != nullptr;
  arrivals.wait(gpu_has_tokens ? block.x : nullptr);
  const std::vector<Expert> experts = busiest_experts(block);
  const Sizes sizes(block);
  if (const Schedule chosen = schedule(experts, sizes, gpu_has_tokens); feeder_ && !chosen.loads.empty()) {
    try {
      return share(leader, block, arrivals, chosen);
    } catch (const Feeder::NoRoom& error) {
      fmt::print(stderr, "symfuse: {}, so the PEs multiply all experts from now on.\n", error.what());
      feeder_.reset();
    }
  }
  arrivals.wait();
  rates_.pes.note(seconds_of(on_pes_alone), sizes.work(experts));
}

void Sharer::share(Leader& leader, const MoeBlock& block, Arrivals& arrivals, const Schedule& schedule) {
  blocks_since_sharing_ = 0;
  const Sizes sizes(block);
  const bool is_all_on_gpu = std::ranges::all_of(schedule.rounds, &Experts::empty);
  bool is_first_round = true;
  const auto fill = [&](std::size_t load, std::byte* weights, const std::function<void()>& hand_over) {
    const Experts experts = schedule.loads[load];
    rates_.unpack.note(seconds_of([&] { unpack_load(leader, block, experts, weights); }),
                       static_cast<double>(std::ssize(experts) * sizes.expert_bytes));
    const bool is_last = load + 1 == schedule.loads.size();
    if (is_last && is_all_on_gpu) arrivals.wait();  // The output may have the tokens' memory.
    hand_over();
    const Experts round = schedule.rounds[load / kBuffersForLoads];
    if (round.empty() || (!is_last && (load + 1) % kBuffersForLoads != 0)) return;
    arrivals.wait();
    run_round(leader, block, round, std::exchange(is_first_round, false));
  };
  const Feeder::Task task{block, x_on_gpu(block, arrivals), schedule.loads, is_all_on_gpu};
  const float* const from_gpu = feeder_.value().multiply(task, rates_, fill);
  if (is_all_on_gpu) return;

  const int64_t hidden = block.out->ne[0];
  const double adding = seconds_of([&] {
    for_each_row(leader, sizes.tokens, [&](int64_t token) {
      const int64_t first = token * hidden;
      std::transform(from_gpu + first, from_gpu + first + hidden, sums_.data() + first,
                     static_cast<float*>(block.out->data) + first, std::plus());
    });
  });
  rates_.gather.note(2 * adding, static_cast<double>(sizes.tokens * sizes.row_bytes));
}

/// The first round gives every token a sum. The others take only the tokens that they need, and add to those.
void Sharer::run_round(Leader& leader, const MoeBlock& block, Experts experts, bool is_first) {
  const Round round(block, experts, is_first);
  const int64_t rows = std::ssize(round.tokens);
  const int64_t hidden = block.out->ne[0];
  const auto* const x = static_cast<const float*>(block.x->data);
  float* const out = make_room(is_first ? sums_ : rows_, rows * hidden);
  if (!is_first)
    for_each_row(leader, rows, [&](int64_t i) { std::copy_n(x + round.tokens[i] * hidden, hidden, out + i * hidden); });

  const RunLayer::Tokens tokens{out, is_first ? x : out, round.ids.data(), round.weights.data(), rows};
  rates_.pes.note(seconds_of([&] { leader.give(RunLayer{block.layer.down.id, hidden, block.slots}, tokens); }),
                  Sizes(block).work(experts));

  if (is_first) return;
  for_each_row(leader, rows, [&](int64_t i) {
    float* const sum = sums_.data() + round.tokens[i] * hidden;
    std::transform(sum, sum + hidden, out + i * hidden, sum, std::plus());
  });
}

}  // namespace symfuse::llama
