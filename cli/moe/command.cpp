#include <algorithm>
#include <numeric>

#include <symfuse/limits.h>
#include <symfuse/moe.h>

#include "compat/moe_files.h"
#include "moe/formats.h"
#include "moe/shared_experts.h"
#include "moe/verify.h"
#include "usage_error.h"
#include "workload.h"

namespace symfuse::cli {
namespace {

void check_weights(const MoeFlags& flags) {
  if (flags.has_format()) {
    if (flags.type_is_int8()) {
      throw UsageError("--data-type {} has int8 weights, not {}: give fp16, bf16 or fp32",
                       MoeFlags::kTypeNames[flags.data_type], flags.weights);
    }
    if (flags.job.device != "cpu")
      throw UsageError("--weights {} runs on CPUs only, not on --device {}", flags.weights, flags.job.device);
    check_width(flags.weights, "-K", flags.hidden);
    check_width(flags.weights, "the intermediate size (half of -N)", flags.intermediate);
  }
  const auto folder = MoeFiles::input_folder(flags.job);
  if (folder && !flags.weights.empty() && !flags.type_is_int8()) {
    throw UsageError("--weights {} makes random weights, and cannot take those in {} ({})", flags.weights,
                     folder->string(), flags.job.data ? "--data" : "INPUT_PATH");
  }
}

void check_placement(const MoeFlags& flags, int pes) {
  if (flags.group_size && !flags.sliced) throw UsageError("--group-size {} needs --sliced", *flags.group_size);
  if (flags.sliced && flags.job.device != "cpu")
    throw UsageError("--sliced runs on CPUs only, not on --device {}", flags.job.device);
  if (flags.group_size && pes % *flags.group_size != 0)
    throw UsageError("--group-size is {}, which does not divide the job's {}", *flags.group_size, counted(pes, "PE"));
}

/// As they are given, as they are packed, a copy of one expert to slice, and for a format one expert's in fp32 for the
/// check.
double memory_for_weights(const MoeFlags& flags) {
  const auto count =
      static_cast<double>(bytes_of(DType::kInt8, {flags.experts_per_pe, 3, flags.hidden, flags.intermediate}));
  const double one_expert = 1 / static_cast<double>(flags.experts_per_pe);
  const double copies = flags.sliced ? 2 + one_expert : 2;
  if (!flags.has_format()) return copies * count * static_cast<double>(size_of(flags.weight_type()));
  return count * (copies * bytes_per_weight(flags.weights) + 4 * one_expert);
}

void check_sizes(const MoeFlags& flags, int pes) {
  const bool is_int8 = !flags.has_format() && flags.weight_type() == DType::kInt8;
  const int64_t widest = is_int8 ? kMaxInt8Depth : kMaxWidth;
  const std::string_view why = is_int8 ? " for int8 weights" : "";
  check_limit("-K", flags.hidden, widest, why);
  check_limit("the intermediate size (half of -N)", flags.intermediate, widest, why);
  check_limit("the number of experts on all PEs", flags.experts_per_pe * pes, kMaxExperts);
  check_limit("--top-k", flags.top_k, kMaxSlots);
}

/// Everything that can be found wrong before a PE starts.
void check_flags(const MoeFlags& flags, const JobLayout& layout) {
  check_weights(flags);
  check_placement(flags, layout.pes);
  const double weights = memory_for_weights(flags);
  const auto tokens = static_cast<double>(bytes_of(flags.dtype(), {flags.tokens, flags.hidden}));
  const auto slots = static_cast<double>(bytes_of(DType::kInt64, {flags.tokens, flags.top_k}));
  if (const auto folder = MoeFiles::input_folder(flags.job)) {
    for (int pe = layout.first_pe; pe < layout.first_pe + layout.local_pes; ++pe)
      MoeFiles(*folder, flags, pe, layout.pes).check();
  }
  check_memory(layout.local_pes * (weights + 2 * tokens + slots));
  check_sizes(flags, layout.pes);
  if (const auto folder = MoeFiles::output_folder(flags.job)) prepare_output_folder(*folder);
}

Report describe(const MoeFlags& flags, int pes) {
  Report report;
  report.workload = "moe";
  const std::string type = MoeFlags::kTypeNames[flags.data_type];
  report.shape = fmt::format("M={} K={} N={}, {} per PE, top {}, {}", flags.tokens, flags.hidden,
                             2 * flags.intermediate, counted(flags.experts_per_pe, "expert"), flags.top_k, type);
  const std::string weights = flags.has_format() ? flags.weights : std::string(name_of(flags.weight_type()));
  const std::string activations(encoding_of(flags) == Encoding::kFloats ? name_of(flags.dtype()) : "int8");
  if (!flags.weights.empty()) report.shape += fmt::format(", {} weights, {} activations", weights, activations);
  const int group_size = flags.placement().group_size(pes);
  if (flags.sliced)
    report.shape += group_size == pes ? ", sliced" : fmt::format(", sliced in groups of {}", group_size);
  report.fields = {{"M", flags.tokens},
                   {"K", flags.hidden},
                   {"N", 2 * flags.intermediate},
                   {"experts_per_pe", flags.experts_per_pe},
                   {"top_k", flags.top_k},
                   {"data_type", type},
                   {"weights", weights},
                   {"activations", activations},
                   {"max_rows", flags.max_rows},
                   {"placement", flags.sliced ? "sliced" : "whole"},
                   {"group_size", int64_t{group_size}}};
  return report;
}

void add_load(Report& report, const Pe& self, const MoeFlags& flags, const MoeStats& stats) {
  std::vector<int64_t> rows = stats.rows_per_expert;
  self.world().all_reduce(rows, rows);
  const std::vector<int64_t> drops = self.all_gather<int64_t>({&stats.dropped_slots, 1});
  const int64_t total = std::accumulate(rows.begin(), rows.end(), int64_t{0});
  const int64_t dropped = std::accumulate(drops.begin(), drops.end(), int64_t{0});
  const auto [fewest, most] = std::minmax_element(rows.begin(), rows.end());
  report.rate =
      6e-9 * static_cast<double>(total) * static_cast<double>(flags.hidden * flags.intermediate) / report.seconds;
  report.rate_unit = encoding_of(flags) == Encoding::kFloats ? "GFLOP/s" : "GOP/s";
  report.lines.emplace_back("rows", fmt::format("{} computed, {} to {} per expert; {} dropped", total, *fewest, *most,
                                                counted(dropped, "slot")));
  report.fields.emplace_back("rows_per_expert", rows);
  report.fields.emplace_back("dropped", dropped);
}

MoeLayer make_layer(const Pe& self, const MoeFlags& flags, MoeInputs& inputs) {
  const Team& world = self.world();
  const MoeConfig config{.num_experts = flags.experts_per_pe * world.size(),
                         .hidden_size = flags.hidden,
                         .intermediate_size = flags.intermediate,
                         .dtype = flags.dtype(),
                         .placement = flags.placement(),
                         .device = self.device(),
                         .quantize_activations = flags.quantize_activations && flags.has_format(),
                         .arithmetic = Arithmetic::kNarrow,
                         .name = "moe"};
  if (!flags.sliced) return {world, config, {inputs.gate_up.weight(), inputs.down.weight()}};
  SharedExperts gate_up(world, inputs.gate_up);
  SharedExperts down(world, inputs.down);
  return MoeLayer::load(world, config, [&](int64_t expert) {
    return MoeWeights{gate_up.fetch(expert), down.fetch(expert)};
  });
}

bool run_on_pe(const Pe& self, const MoeFlags& flags) {
  const Team& world = self.world();
  Report report = describe(flags, world.size());
  // PEs that slice read each other's matrices, so those must have one layout.
  const bool shares_transposed = flags.sliced && flags.trans_b;
  self.agree_on(
      fmt::format("moe {}{}, --max-rows {}", report.shape, shares_transposed ? ", --trans-b 1" : "", flags.max_rows));

  std::optional<MoeFiles> files;
  if (const auto folder = MoeFiles::input_folder(flags.job)) files.emplace(*folder, flags, world.pe(), world.size());
  self.progress(files ? "reading the inputs" : "making the inputs");
  MoeInputs inputs = files ? files->read() : random_inputs(flags, world.pe(), world.size());

  self.progress("packing the weights");
  const Device device = self.device();
  MoeLayer layer = make_layer(self, flags, inputs);
  const Array out(flags.dtype(), {flags.tokens, flags.hidden});
  const Resident result(out, device);
  const Resident x(inputs.x, device);
  const Resident expert_ids(inputs.expert_ids, device);
  const Resident expert_weights(inputs.expert_weights, device);
  const MoeStats* stats = nullptr;
  self.time(report, [&] {
    stats =
        &layer.forward(result.view(), x.view(), expert_ids.view(), expert_weights.view(), {.capacity = flags.max_rows});
  });
  result.fetch();
  add_load(report, self, flags, *stats);

  if (const auto folder = MoeFiles::output_folder(flags.job))
    write_whole(*folder / MoeFiles::output_name(world.pe()), out.bytes());
  if (!flags.job.no_verify) {
    std::optional<Array> golden;
    if (files && files->golden().exists()) golden = files->golden().read();
    report.check = verify_moe(self, flags, inputs, out, golden);
  }
  return self.publish(report);
}

}  // namespace

int execute(const MoeFlags& flags) {
  const JobLayout layout(flags.job);
  check_flags(flags, layout);
  return run_job(flags.job, layout, [&](const Pe& self) { return run_on_pe(self, flags); });
}

}  // namespace symfuse::cli
