#include <algorithm>
#include <numeric>

#include <symfuse/limits.h>
#include <symfuse/matmul.h>

#include "compat/matmul_files.h"
#include "matmul/shapes.h"
#include "matmul/verify.h"
#include "usage_error.h"

namespace symfuse::cli {
namespace {

using Operator = MatmulFlags::Operator;

std::optional<std::filesystem::path> output_folder(const JobFlags& flags) { return flags.out ? flags.out : flags.data; }

/// Everything that can be found wrong before a PE starts.
void check_flags(const MatmulFlags& flags, const std::vector<MatmulShape>& shapes, const JobLayout& layout) {
  if (output_folder(flags.job) && shapes.size() > 1) {
    throw UsageError("{} has {} shapes, but --data and --out take one", flags.shapes->string(), shapes.size());
  }
  for (int pe = layout.first_pe; flags.job.data && pe < layout.first_pe + layout.local_pes; ++pe) {
    MatmulFiles(*flags.job.data, flags, shapes[0], pe, layout.pes).check(!flags.job.no_verify);
  }
  double most = 0;
  for (const MatmulShape& shape : shapes) {
    const auto bytes = [&](DType type, const Dims& dims) { return static_cast<double>(bytes_of(type, dims)); };
    const int copies = flags.op == Operator::kAllGather ? layout.pes : 1;
    const double results =
        bytes(flags.out_type(), {copies, shape.m, shape.n}) * (output_folder(flags.job) ? 1 + copies : 1);
    most = std::max(most, bytes(flags.type, {shape.m, shape.k}) + 2 * bytes(flags.type, {shape.k, shape.n}) + results);
  }
  check_memory(layout.local_pes * most);
  for (const MatmulShape& shape : shapes) {
    if (flags.type == DType::kInt8) check_limit("K", shape.k, kMaxInt8Depth, " for int8");
  }
  if (const auto folder = output_folder(flags.job)) prepare_output_folder(*folder);
}

MatmulInputs random_inputs(const MatmulFlags& flags, const MatmulShape& shape, int pe) {
  const bool int8 = flags.type == DType::kInt8;
  MatmulInputs inputs{{flags.type, stored_shape(shape.m, shape.k, flags.trans_a)},
                      {flags.type, stored_shape(shape.k, shape.n, flags.trans_b)},
                      int8 ? Array(DType::kFloat32, {shape.m}) : Array(),
                      int8 ? Array(DType::kFloat32, {shape.n}) : Array()};
  inputs.a.randomize(flags.job.seed, int64_t{4} * pe);
  inputs.b.randomize(flags.job.seed, 4 * pe + 1);
  inputs.a_scales.randomize(flags.job.seed, 4 * pe + 2, 0.01F);
  inputs.b_scales.randomize(flags.job.seed, 4 * pe + 3, 0.01F);
  return inputs;
}

/// Collective. The output file has all of the result, so PE 0 collects the other PEs' parts.
void write_output(const Pe& self, const MatmulFlags& flags, const Array& out) {
  const Team& world = self.world();
  if (!output_folder(flags.job)) return;
  const int64_t count = flags.op == Operator::kAllReduce && world.pe() != 0 ? 0 : std::ssize(out.bytes());
  std::vector<int64_t> receive = self.all_gather<int64_t>({&count, 1});
  if (world.pe() != 0) std::fill(receive.begin(), receive.end(), 0);
  std::vector<int64_t> send(world.size());
  send[0] = count;
  const Array all(DType::kUInt8, {std::accumulate(receive.begin(), receive.end(), int64_t{0})});
  world.all_to_all(all.view(), {out.data<void>(), DType::kUInt8, {count}}, {send, receive});
  if (world.pe() == 0) write_whole(*output_folder(flags.job) / MatmulFiles::kOutput, all.bytes());
}

bool run_shape(const Pe& self, const MatmulFlags& flags, const MatmulShape& shape) {
  const Team& world = self.world();
  Report report;
  report.workload = MatmulFlags::kNames[static_cast<int>(flags.op)];
  report.shape = fmt::format("M={} K={} N={}, {}{}{}", shape.m, shape.k, shape.n, name_of(flags.type),
                             flags.trans_a ? ", A transposed" : "", flags.trans_b ? ", B transposed" : "");
  report.fields = {{"M", shape.m},
                   {"K", shape.k},
                   {"N", shape.n},
                   {"type", std::string(name_of(flags.type))},
                   {"trans_a", int64_t{flags.trans_a}},
                   {"trans_b", int64_t{flags.trans_b}}};
  self.agree_on(
      fmt::format("{} {}{}", report.workload, report.shape, output_folder(flags.job) ? ", with an output file" : ""));

  std::optional<MatmulFiles> files;
  if (flags.job.data) files.emplace(*flags.job.data, flags, shape, world.pe(), world.size());
  self.progress(files ? "reading the inputs" : "making the inputs");
  const MatmulInputs inputs = files ? files->read() : random_inputs(flags, shape, world.pe());
  const Device device = self.device();
  const Resident stored[] = {
      {inputs.a, device}, {inputs.b, device}, {inputs.a_scales, device}, {inputs.b_scales, device}};
  const ConstTensorView a = as_operand(stored[0].view(), flags.trans_a);
  const ConstTensorView b = as_operand(stored[1].view(), flags.trans_b);
  const int64_t rows = flags.op == Operator::kAllGather ? world.size() * shape.m : shape.m;
  const Array out(flags.out_type(),
                  {flags.op == Operator::kReduceScatter ? scattered_rows(world, rows).count : rows, shape.n});
  const Resident result(out, device);
  const MatmulOptions scales{stored[2].view(), stored[3].view()};
  self.time(report, [&] {
    if (flags.op == Operator::kReduceScatter) matmul_reduce_scatter(world, result.view(), a, b, scales);
    if (flags.op == Operator::kAllReduce) matmul_all_reduce(world, result.view(), a, b, scales);
    if (flags.op == Operator::kAllGather)
      all_gather_matmul(world, result.view(), a, b, {scales.a_scales, scales.b_scales});
  });
  result.fetch();
  report.rate =
      2e-9 * world.size() * static_cast<double>(rows) * static_cast<double>(shape.k * shape.n) / report.seconds;
  report.rate_unit = flags.type == DType::kInt8 ? "GOP/s" : "GFLOP/s";

  write_output(self, flags, out);
  if (!flags.job.no_verify) {
    self.progress("checking");
    std::optional<Array> golden;
    if (files && files->golden().exists()) golden = files->golden().read();
    report.check = verify_matmul(self, flags, shape, inputs, out, golden);
  }
  return self.publish(report);
}

}  // namespace

int execute(const MatmulFlags& flags) {
  const JobLayout layout(flags.job);
  const std::vector<MatmulShape> shapes = flags.shapes ? read_shapes(*flags.shapes) : std::vector{flags.shape};
  check_flags(flags, shapes, layout);
  return run_job(flags.job, layout, [&](const Pe& self) {
    bool passed = true;
    for (const MatmulShape& shape : shapes) passed = run_shape(self, flags, shape) && passed;
    return passed;
  });
}

}  // namespace symfuse::cli
