#include "backend/gpu/schedule.h"

#include <algorithm>
#include <numeric>

namespace symfuse::llama {
namespace {

/// Of a load, unless a single expert is larger.
constexpr int64_t kMostBytes = 64 << 20;
/// Reading an expert's weights takes about as long as multiplying this many rows.
constexpr int64_t kRowsToRead = 6;
constexpr std::size_t kSamplesToKeep = 4;

int64_t divide_up(int64_t count, int64_t divisor) { return (count + divisor - 1) / divisor; }

int64_t rows_of(Experts experts) {
  return std::transform_reduce(experts.begin(), experts.end(), int64_t{0}, std::plus(),
                               [](const Expert& expert) { return std::ssize(expert.slots); });
}

int64_t least_loads(int64_t experts, const Sizes& sizes) {
  return divide_up(experts, std::max<int64_t>(kMostBytes / sizes.expert_bytes, 1));
}

/// The GPU gets the first `count` experts. By the end of each round but the last, the PEs have done `work_until` it.
Schedule cut(Experts experts, const Sizes& sizes, int64_t count, int64_t loads,
             const std::function<double(double round)>& work_until) {
  Schedule schedule;
  for (int load = 0; load < loads; ++load) {
    const RowRange part = share_of(count, static_cast<int>(loads), load);
    schedule.loads.push_back(experts.subspan(part.first, part.count));
  }
  Experts rest = experts.subspan(count);
  double done = 0;
  for (int64_t round = 0; round + 1 < divide_up(loads, kBuffersForLoads); ++round) {
    std::size_t taken = 0;
    for (; taken < rest.size(); ++taken) {
      const double work = sizes.work(rest.subspan(taken, 1));
      if (done + work > work_until(static_cast<double>(round))) break;
      done += work;
    }
    schedule.rounds.push_back(rest.first(taken));
    rest = rest.subspan(taken);
  }
  schedule.rounds.push_back(rest);
  return schedule;
}

/// A way to share a batch.
struct Split {
  int64_t count = 0;  ///< Of the GPU's experts.
  int64_t loads = 0;
  double gpu_work = 0;
  double pe_work = 0;
  int64_t pe_rows = 0;
};

struct Forecast {
  double seconds = 0;
  // The work that the PEs can do without keeping the link waiting.
  double first_round = 0;
  double other_rounds = 0;
};

/// The tokens cross the link once, to the side that lacks them, and the GPU's sums come back.
Forecast forecast(const Split& split, const Sizes& sizes, const Rates& rates, bool gpu_has_tokens) {
  const auto bytes_of = [&](int64_t rows) { return static_cast<double>(rows * sizes.row_bytes); };
  const double crossing = rates.link.seconds_for(bytes_of(sizes.tokens));
  const double pes_have_tokens_at = gpu_has_tokens ? crossing : 0;
  if (split.loads == 0) return {pes_have_tokens_at + rates.pes.seconds_for(split.pe_work)};

  const auto loads = static_cast<double>(split.loads);
  const double load_bytes = static_cast<double>(split.count * sizes.expert_bytes) / loads;
  const double unpack = rates.unpack.seconds_for(load_bytes);
  const double send = rates.link.seconds_for(load_bytes);
  const double multiply = rates.gpu.seconds_for(split.gpu_work / loads);
  const double beat = std::max({unpack, send, multiply});
  const double link_starts_at = std::max(unpack, gpu_has_tokens ? 0 : crossing);
  const double gpu_ends_at = link_starts_at + send + multiply + (loads - 1) * beat + crossing;
  if (split.pe_rows == 0) return {gpu_ends_at};

  const double pes_wait = std::max(pes_have_tokens_at - std::min<double>(loads, kBuffersForLoads) * unpack, 0.0);
  const int64_t gathered = std::min(split.pe_rows, sizes.tokens * divide_up(split.loads, kBuffersForLoads));
  const double working = rates.pes.seconds_for(split.pe_work) + rates.gather.seconds_for(bytes_of(gathered));
  const double adding = rates.gather.seconds_for(bytes_of(std::min(split.pe_rows, sizes.tokens))) / 2;
  const double gap = kBuffersForLoads * (beat - unpack);
  const double pace = split.pe_work / working;
  return {std::max(gpu_ends_at + adding, loads * unpack + pes_wait + working),
          pace * (gap + link_starts_at - unpack - pes_wait), pace * gap};
}

}  // namespace

Sizes::Sizes(const MoeBlock& block) : row_bytes(static_cast<int64_t>(block.out->nb[1])), tokens(block.out->ne[1]) {
  for (const ggml_tensor* const stack : block.stacks) expert_bytes += static_cast<int64_t>(stack->nb[2]);
}

double Sizes::work(Experts experts) const {
  return static_cast<double>(expert_bytes) * static_cast<double>(rows_of(experts) + kRowsToRead * std::ssize(experts));
}

void Rate::note(double seconds, double units) {
  if (units <= 0) return;
  if (samples_.size() == kSamplesToKeep) samples_.pop_front();
  samples_.push_back(seconds / units);
}

double Rate::seconds_for(double units) const { return samples_.empty() ? 0 : units * std::ranges::min(samples_); }

Schedule schedule_for_share(Experts experts, const Sizes& sizes, double share) {
  int64_t count = 0;
  for (double left = share * static_cast<double>(rows_of(experts)); left > 0; ++count)
    left -= static_cast<double>(experts[count].slots.size());
  const int64_t loads = std::min(count, 2 * least_loads(count, sizes));
  const double work_of_a_round =
      sizes.work(experts.subspan(count)) / static_cast<double>(divide_up(loads, kBuffersForLoads));
  return cut(experts, sizes, count, loads, [&](double round) { return (round + 1) * work_of_a_round; });
}

Schedule fastest_schedule(Experts experts, const Sizes& sizes, const Rates& rates, bool gpu_has_tokens,
                          double least_gain) {
  Split split{.pe_work = sizes.work(experts), .pe_rows = rows_of(experts)};
  Split best = split;
  Forecast soonest{forecast(split, sizes, rates, gpu_has_tokens).seconds / least_gain};
  for (const Expert& expert : experts) {
    const double work = sizes.work({&expert, 1});
    ++split.count;
    split.gpu_work += work;
    split.pe_work -= work;
    split.pe_rows -= std::ssize(expert.slots);
    // More loads overlap better, and cut the PEs' work into more rounds.
    for (const int64_t finer : {1, 2, 4}) {
      split.loads = std::min(split.count, finer * least_loads(split.count, sizes));
      const Forecast each = forecast(split, sizes, rates, gpu_has_tokens);
      if (each.seconds < soonest.seconds) std::tie(best, soonest) = std::pair(split, each);
    }
  }
  Schedule schedule = cut(experts, sizes, best.count, best.loads,
                          [&](double round) { return soonest.first_round + round * soonest.other_rounds; });
  schedule.seconds = soonest.seconds;
  return schedule;
}

}  // namespace symfuse::llama
