#include "backend/gpu/sharer.h"

#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include "backend/gpu/stopwatch.h"
#include "backend/tensors.h"
#include "job/start.h"

namespace symfuse::llama {
namespace {

/// llama.cpp's GPUs offload from this many tokens on. It is for those that do not say.
constexpr int64_t kLeastTokensForExperts = 32;
/// A core multiplies about this many rows in the time that the scheduler takes to read a matrix back and send it.
constexpr int64_t kDenseRowsOfACore = 32;
constexpr int64_t kLeastRowsForDense = 128;

/// Sharing must promise this, since rates are only estimates.
constexpr double kLeastGain = 1.1;

/// A trial times one load, and gives the GPU a small share if it would have none. Trials are frequent at first, while
/// the GPU may still be compiling its kernels, and then ever rarer.
constexpr double kShareOfATrial = 1.0 / 16;
constexpr std::size_t kBlocksWithoutRates = 2;
constexpr std::size_t kMostBlocksForATrial = 256;

}  // namespace

Sharer::Sharer(ggml_backend_dev_t gpu, std::optional<double> share)
    : gpu_(gpu),
      share_(share),
      least_dense_rows_(std::max(kLeastRowsForDense, share ? 0 : kDenseRowsOfACore * job_plan().cores)),
      feeder_(std::in_place, gpu) {}

bool Sharer::hands_over(const ggml_tensor& product) const {
  return product.op == GGML_OP_MUL_MAT && ggml_nrows(&product) >= least_dense_rows_ &&
         job_plan().pes == job_plan().local_pes && ggml_backend_dev_offload_op(gpu_, &product) &&
         ggml_backend_dev_supports_op(gpu_, &product);
}

bool Sharer::can_share(const MoeBlock& block, const ggml_tensor& product) const {
  const bool is_long =
      share_ ? block.out->ne[1] >= kLeastTokensForExperts : ggml_backend_dev_offload_op(gpu_, &product);
  return is_long && feeder_ && Feeder::can_multiply(gpu_, block);
}

const ggml_tensor* Sharer::x_on_gpu(const MoeBlock& block, const Arrivals& arrivals) const {
  const ggml_tensor* const x = arrivals.original_of(*block.x);
  return x != nullptr && ggml_backend_buffer_get_type(x->buffer) == ggml_backend_dev_buffer_type(gpu_) ? x : nullptr;
}

bool Sharer::is_trial() const {
  return !share_ && (std::has_single_bit(blocks_) || blocks_ % kMostBlocksForATrial == 0);
}

Schedule Sharer::schedule(Experts experts, const Sizes& sizes, bool gpu_has_tokens) const {
  if (share_) return schedule_for_share(experts, sizes, *share_);
  // A GPU may overlap less than the forecast assumes. Sharing must then promise that much more.
  const double least_gain = is_trial() ? kLeastGain : std::max(kLeastGain, overrun_.seconds_for(1));
  const Schedule fastest =
      blocks_ > kBlocksWithoutRates ? fastest_schedule(experts, sizes, rates_, gpu_has_tokens, least_gain) : Schedule();
  return is_trial() && fastest.loads.empty() ? schedule_for_share(experts, sizes, kShareOfATrial) : fastest;
}

void Sharer::run(Leader& leader, const MoeBlock& block, Arrivals& arrivals, const std::function<void()>& on_pes_alone) {
  const bool gpu_has_tokens = x_on_gpu(block, arrivals) != nullptr;
  arrivals.wait(gpu_has_tokens ? block.x : nullptr);
  const std::vector<Expert> experts = busiest_experts(block);
  const Sizes sizes(block);
  ++blocks_;
  if (const Schedule chosen = schedule(experts, sizes, gpu_has_tokens); feeder_ && !chosen.loads.empty()) {
    try {
      return overrun_.note(seconds_of([&] { share(leader, *feeder_, block, arrivals, chosen); }), chosen.seconds);
    } catch (const Feeder::NoRoom& error) {
      fmt::print(stderr, "symfuse: {}, so the PEs multiply all experts from now on.\n", error.what());
      feeder_.reset();
    }
  }
  arrivals.wait();
  rates_.pes.note(seconds_of(on_pes_alone), sizes.work(experts));
}

void Sharer::share(Leader& leader, Feeder& feeder, const MoeBlock& block, Arrivals& arrivals,
                   const Schedule& schedule) try {
  const Sizes sizes(block);
  double moving = 0;
  int64_t moved_rows = 0;
  feeder.begin(block, x_on_gpu(block, arrivals));
  rounds_.begin(block);
  for (std::size_t load = 0; load < schedule.loads.size(); ++load) {
    const Experts experts = schedule.loads[load];
    std::byte* const weights = feeder.prepare(experts);
    rates_.unpack.note(seconds_of([&] { unpack_load(leader, block, experts, weights); }),
                       static_cast<double>(std::ssize(experts) * sizes.expert_bytes));
    feeder.launch(is_trial() && load == 0 ? &rates_ : nullptr);

    const bool is_last = load + 1 == schedule.loads.size();
    const bool ends_a_pair = is_last || (load + 1) % kBuffersForLoads == 0;
    const Experts round = ends_a_pair ? schedule.rounds[load / kBuffersForLoads] : Experts();
    if (is_last || !round.empty()) arrivals.wait();
    if (!round.empty()) moving += seconds_of([&] { moved_rows += rounds_.gather(leader, round); });
    if (is_last) feeder.fetch_sums();  // Not before, since the output may have the input's memory.
    if (!round.empty()) rates_.pes.note(seconds_of([&] { rounds_.multiply(leader); }), sizes.work(round));
  }
  feeder.wait();
  moving += seconds_of([&] { rounds_.add_to_output(leader); });
  rates_.gather.note(moving, static_cast<double>(moved_rows * sizes.row_bytes));
} catch (...) {
  feeder.wait();
  throw;
}

}  // namespace symfuse::llama
