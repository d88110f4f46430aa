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
/// Sharing must promise this, since rates are only estimates.
constexpr double kLeastGain = 1.1;

int64_t divide_up(int64_t count, int64_t divisor) { return (count + divisor - 1) / divisor; }

int64_t rows_of(Experts experts) {
  return std::transform_reduce(experts.begin(), experts.end(), int64_t{0}, std::plus(),
                               [](const Expert& expert) { return std::ssize(expert.slots); });
}

int64_t least_loads(int64_t experts, const Sizes& sizes) {
  return divide_up(experts, std::max<int64_t>(kMostBytes / sizes.expert_bytes, 1));
}

/// The GPU gets the first `count` experts. Each round but the last has the work that `work_of` allows it.
Schedule cut(Experts experts, const Sizes& sizes, int64_t count, int64_t loads,
             const std::function<double(int64_t round)>& work_of) {
  Schedule schedule;
  for (int load = 0; load < loads; ++load) {
    const RowRange part = share_of(count, static_cast<int>(loads), load);
    schedule.loads.push_back(experts.subspan(part.first, part.count));
  }
  Experts rest = experts.subspan(count);
  for (int64_t round = 0; round + 1 < divide_up(loads, kBuffersForLoads); ++round) {
    std::size_t taken = 0;
    for (double left = work_of(round); taken < rest.size() && (left -= sizes.work(rest.subspan(taken, 1))) >= 0;)
      ++taken;
    schedule.rounds.push_back(rest.first(taken));
    rest = rest.subspan(taken);
  }
  schedule.rounds.push_back(rest);
  return schedule;
}

/// How long a schedule and its steps will take, in seconds.
struct Forecast {
  int64_t count = 0;
  int64_t loads = 0;
  double total = 0;
  double first_round = 0;
  double other_rounds = 0;
};

/// If the GPU gets `count` experts in that many `loads`.
Forecast forecast(const Sizes& sizes, const Rates& rates, int64_t count, int64_t loads, double gpu_work,
                  double pe_work, int64_t pe_rows) {
  const auto each = static_cast<double>(loads);
  const double load_bytes = static_cast<double>(count * sizes.expert_bytes) / each;
  const double unpack = rates.unpack.seconds_for(load_bytes);
  const double send = rates.link.seconds_for(load_bytes);
  const double multiply = rates.gpu.seconds_for(gpu_work / each);
  const double send_batch = rates.link.seconds_for(static_cast<double>(sizes.tokens * sizes.row_bytes));
  const double beat = std::max({unpack, send, multiply});
  const double start = std::max(unpack, send_batch);
  const double on_gpu = start + send + multiply + (each - 1) * beat + send_batch;

  const int64_t gathered = std::min(pe_rows, sizes.tokens * (divide_up(loads, kBuffersForLoads) - 1));
  const double on_pes = each * unpack + rates.pes.seconds_for(pe_work) +
                        rates.gather.seconds_for(static_cast<double>(gathered * sizes.row_bytes));
  const double add = pe_rows > 0 ? rates.gather.seconds_for(static_cast<double>(sizes.tokens * sizes.row_bytes)) / 2 : 0;
  const double gap = kBuffersForLoads * (beat - unpack);
  return {count, loads, std::max(on_gpu, on_pes) + add, gap + start - unpack, gap};
}

}  // namespace

Sizes::Sizes(const MoeBlock& block)
    : row_bytes(static_cast<int64_t>(block.out->nb[1])), tokens(block.out->ne[1]) {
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
  const double pe_work = sizes.work(experts.subspan(count));
  return cut(experts, sizes, count, loads,
             [&](int64_t /*round*/) { return pe_work / static_cast<double>(divide_up(loads, kBuffersForLoads)); });
}

Schedule fastest_schedule(Experts experts, const Sizes& sizes, const Rates& rates) {
  const double all_work = sizes.work(experts);
  Forecast best{.total = rates.pes.seconds_for(all_work) / kLeastGain};
  double gpu_work = 0;
  int64_t pe_rows = rows_of(experts);
  for (int64_t count = 1; count <= std::ssize(experts); ++count) {
    gpu_work += sizes.work(experts.subspan(count - 1, 1));
    pe_rows -= std::ssize(experts[count - 1].slots);
    // More loads overlap better, and cut the PEs' work into more rounds.
    for (const int64_t finer : {1, 2, 4}) {
      const int64_t loads = std::min(count, finer * least_loads(count, sizes));
      const Forecast each = forecast(sizes, rates, count, loads, gpu_work, all_work - gpu_work, pe_rows);
      if (each.total < best.total) best = each;
    }
  }
  return cut(experts, sizes, best.count, best.loads, [&](int64_t round) {
    return (round == 0 ? best.first_round : best.other_rounds) / rates.pes.seconds_for(1);
  });
}

}  // namespace symfuse::llama
