#include <algorithm>
#include <cmath>

#include <symfuse/kv_cache.h>

#include "array.h"
#include "raw_files.h"
#include "usage_error.h"
#include "workload.h"

namespace symfuse::cli {
namespace {

/// The inputs are made, and the cache is read back, this many rows at a time.
constexpr int64_t kRowsAtOnce = 1024;

/// In multiply-adds: about a second's worth.
constexpr double kAffordableCheck = 1e9;

class Workload {
 public:
  Workload(const Pe& self, const AttentionFlags& flags)
      : self_(self), flags_(flags), cache_(self.world(), flags.cache()) {
    for (int64_t first = 0; first < flags.context; first += kRowsAtOnce) {
      self.progress(fmt::format("filling the cache: {} of {} rows", first, flags.context));
      const RowRange rows{first, std::min(kRowsAtOnce, flags.context - first)};
      const auto [k, v] = arrays_for(rows);
      k.randomize(flags.job.seed, 2 * first + 1);
      if (!flags.latent) v.randomize(flags.job.seed, 2 * first + 2);
      cache_.write(rows, rows, k.view(), v.view());
    }
    q_.randomize(flags.job.seed, 0, 2);
  }

  const Array& out() const { return out_; }
  int64_t held_bytes() const { return cache_.held_bytes(); }

  void attend() const {
    cache_.attend(out_.view(), q_.view(), {{flags_.queries, RowRange{0, flags_.context}}}, {.window = flags_.window});
  }

  RowRange seen_by(int64_t token) const {
    const int64_t end = flags_.context - flags_.queries + token + 1;
    const int64_t count = std::min(end, flags_.window.value_or(end));
    return {end - count, count};
  }

  /// Collective. Some of the outputs against fp64, on the cache's own values.
  Report::Check check() const {
    const int64_t heads = flags_.heads;
    const auto cost = static_cast<double>(seen_by(flags_.queries - 1).count * (key_size_ + value_size_));
    const std::vector<int64_t> chosen = evenly_spaced(flags_.queries * heads, kAffordableCheck / cost);
    // The scores of normal inputs are small, so their exponentials need no shift.
    std::vector<std::vector<double>> sums(chosen.size(), std::vector<double>(value_size_ + 1));
    for (int64_t first = 0; first < flags_.context; first += kRowsAtOnce) {
      self_.progress(fmt::format("checking: {} of {} rows", first, flags_.context));
      const RowRange rows{first, std::min(kRowsAtOnce, flags_.context - first)};
      const auto [k, v] = arrays_for(rows);
      cache_.read(k.view(), v.view(), rows);
      for (std::size_t i = 0; i < chosen.size(); ++i) add_rows(sums[i], chosen[i], rows, k, flags_.latent ? k : v);
    }

    double errors = 0;
    double squares = 0;
    for (std::size_t i = 0; i < chosen.size(); ++i) {
      for (int64_t column = 0; column < value_size_; ++column) {
        const double exact = sums[i][column] / sums[i].back();
        errors += std::pow(out_.data<float>()[chosen[i] * value_size_ + column] - exact, 2);
        squares += exact * exact;
      }
    }
    const double error = std::sqrt(errors / squares);
    const double limit = flags_.key_type == KvType::kF32 && *cache_.config().value_type == KvType::kF32 ? 1e-5 : 2e-3;
    return {self_.all_have(error <= limit), error,
            fmt::format("relative error {:.1e} against fp64 (limit {:.0e}), in {} of {} rows", error, limit,
                        chosen.size(), flags_.queries * heads)};
  }

 private:
  std::pair<Array, Array> arrays_for(RowRange rows) const {
    return {Array(DType::kFloat32, {rows.count, flags_.kv_heads, key_size_}),
            flags_.latent ? Array() : Array(DType::kFloat32, {rows.count, flags_.kv_heads, value_size_})};
  }

  /// Adds the weighted values that a query sees of `rows` to `sums`, and the weights to its last entry.
  void add_rows(std::vector<double>& sums, int64_t query, RowRange rows, const Array& k, const Array& v) const {
    const RowRange seen = seen_by(query / flags_.heads);
    const int64_t kv_head = query % flags_.heads / (flags_.heads / flags_.kv_heads);
    const int64_t end = std::min(seen.first + seen.count, rows.first + rows.count);
    for (int64_t row = std::max(seen.first, rows.first); row < end; ++row) {
      const int64_t slot = (row - rows.first) * flags_.kv_heads + kv_head;
      double score = 0;
      for (int64_t i = 0; i < key_size_; ++i)
        score += double{q_.data<float>()[query * key_size_ + i]} * k.data<float>()[slot * key_size_ + i];
      const double weight = std::exp(score / std::sqrt(key_size_));
      for (int64_t i = 0; i < value_size_; ++i) sums[i] += weight * v.data<float>()[slot * v.view().size(2) + i];
      sums.back() += weight;
    }
  }

  const Pe& self_;
  const AttentionFlags& flags_;
  KvCache cache_;
  const int64_t key_size_ = flags_.key_size;
  const int64_t value_size_ = *cache_.config().value_size;
  const Array q_{DType::kFloat32, {flags_.queries, flags_.heads, key_size_}};
  const Array out_{DType::kFloat32, {flags_.queries, flags_.heads, value_size_}};
};

bool run_on_pe(const Pe& self, const AttentionFlags& flags) {
  const int64_t value_size = flags.value_size.value_or(flags.key_size);
  const std::string key_type(name_of(flags.key_type));
  const std::string value_type(name_of(flags.value_type.value_or(flags.key_type)));
  Report report;
  report.workload = "attention";
  report.shape = fmt::format("{} on {}, {} heads on {}, keys {} {}, {}values {} {}{}", counted(flags.queries, "token"),
                             counted(flags.context, "position"), flags.heads, flags.kv_heads, flags.key_size, key_type,
                             flags.latent ? "latent " : "", value_size, value_type,
                             flags.window ? fmt::format(", window {}", *flags.window) : "");
  self.agree_on(fmt::format("attention {}, --seed {}", report.shape, flags.job.seed));

  const Workload workload(self, flags);
  self.time(report, [&] { workload.attend(); });
  double pairs = 0;
  for (int64_t token = 0; token < flags.queries; ++token) pairs += static_cast<double>(workload.seen_by(token).count);
  report.rate = 2e-9 * pairs * static_cast<double>(flags.heads * (flags.key_size + value_size)) / report.seconds;
  report.rate_unit = "GFLOP/s";
  const int64_t held = workload.held_bytes();
  report.fields = {{"queries", flags.queries},
                   {"context", flags.context},
                   {"heads", flags.heads},
                   {"kv_heads", flags.kv_heads},
                   {"key_size", flags.key_size},
                   {"value_size", value_size},
                   {"key_type", key_type},
                   {"value_type", value_type},
                   {"latent", int64_t{flags.latent}},
                   {"window", flags.window.value_or(0)},
                   {"held_bytes", self.all_gather(std::span(&held, 1))}};

  if (flags.job.out)
    write_whole(*flags.job.out / fmt::format("output_{}.bin", self.world().pe()), workload.out().bytes());
  if (!flags.job.no_verify) report.check = workload.check();
  return self.publish(report);
}

}  // namespace

int execute(const AttentionFlags& flags) {
  const JobLayout layout(flags.job);
  const int64_t value_size = flags.value_size.value_or(flags.key_size);
  if (flags.job.device != "cpu") throw UsageError("--device {}: attention runs only on CPUs", flags.job.device);
  if (flags.job.data)
    throw UsageError("--data {}: attention makes its own values, and reads no files", flags.job.data->string());
  if (flags.queries > flags.context)
    throw UsageError("--queries is {}, but --context, which includes them, is {}", flags.queries, flags.context);
  if (flags.heads % flags.kv_heads != 0)
    throw UsageError("--heads is {}, which is not a multiple of --kv-heads {}", flags.heads, flags.kv_heads);
  const int64_t row_bytes =
      symfuse::bytes_of(flags.key_type, flags.key_size) +
      (flags.latent ? 0 : symfuse::bytes_of(flags.value_type.value_or(flags.key_type), value_size));
  const auto each = bytes_of(DType::kFloat32, {flags.queries + kRowsAtOnce, flags.heads, flags.key_size + value_size});
  const auto cache = bytes_of(DType::kUInt8, {flags.context, flags.kv_heads, row_bytes});
  check_memory(layout.local_pes * (static_cast<double>(each) + static_cast<double>(cache) / layout.pes));
  if (flags.job.out) prepare_output_folder(*flags.job.out);
  return run_job(flags.job, layout, [&](const Pe& self) { return run_on_pe(self, flags); });
}

}  // namespace symfuse::cli
