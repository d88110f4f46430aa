#include "compat/moe_files.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include <fmt/core.h>

namespace symfuse::cli {
namespace {

/// From [matrix][columns / width][padded rows][width] to `shape`, which is [matrix][rows][columns].
Array from_panels(const Array& panels, const Dims& shape) {
  Array plain(panels.dtype(), shape);
  const Dims& stored = panels.view().shape();
  const int64_t size = size_of(panels.dtype());
  const int64_t width = stored[3];
  for (int64_t matrix = 0; matrix < shape[0]; ++matrix) {
    for (int64_t row = 0; row < shape[1]; ++row) {
      for (int64_t panel = 0; panel < stored[1]; ++panel) {
        std::memcpy(plain.data<char>() + ((matrix * shape[1] + row) * shape[2] + panel * width) * size,
                    panels.data<char>() + ((matrix * stored[1] + panel) * stored[2] + row) * width * size,
                    std::min(width, shape[2] - panel * width) * size);
      }
    }
  }
  return plain;
}

}  // namespace

std::optional<std::filesystem::path> MoeFiles::input_folder(const JobFlags& flags) {
  const char* variable = std::getenv("INPUT_PATH");
  if (flags.data || variable == nullptr || *variable == '\0') return flags.data;
  return variable;
}

std::optional<std::filesystem::path> MoeFiles::output_folder(const JobFlags& flags) {
  if (flags.out || !input_folder(flags)) return flags.out;
  return "out";
}

std::string MoeFiles::output_name(int pe) { return fmt::format("output_{}.bin", pe); }

MoeFiles::MoeFiles(std::filesystem::path folder, const MoeFlags& flags, int pe, int pes)
    : folder_(std::move(folder)),
      flags_(flags),
      pe_(pe),
      pes_(pes),
      x_(input(fmt::format("matrix_a_{}", pe), flags.dtype(), {flags.tokens, flags.hidden})),
      ids_(input(fmt::format("expert_idx_{}", pe), DType::kInt32, {flags.tokens, flags.top_k})),
      weights_(input("probs", DType::kFloat32, {flags.tokens, flags.top_k})),
      gate_up_(matrix_files(1, flags.hidden, 2 * flags.intermediate)),
      down_(matrix_files(2, flags.intermediate, flags.hidden)) {}

RawFile MoeFiles::input(const std::string& stem, DType type, const Dims& shape) const {
  return {folder_ / fmt::format("{}_{}_1_{}_{}_{}_{}_{}_1.bin", stem, flags_.data_type, flags_.tokens, flags_.hidden,
                                2 * flags_.intermediate, flags_.experts_per_pe, pes_),
          type, shape};
}

MoeFiles::MatrixFiles MoeFiles::matrix_files(int which, int64_t inputs, int64_t outputs) const {
  const int64_t experts = flags_.experts_per_pe;
  const Dims shape = flags_.trans_b ? Dims{experts, outputs, inputs} : Dims{experts, inputs, outputs};
  const int64_t width = flags_.int8() ? 32 : 16;
  const Dims panels{experts, (shape[2] + width - 1) / width, (shape[1] + 15) / 16 * 16, width};
  MatrixFiles files{
      input(fmt::format("matrix_b{}_{}", which, pe_), flags_.weight_type(), flags_.weight_nz ? panels : shape),
      std::nullopt, shape};
  if (flags_.int8()) {
    // Data type 2 keeps each scale in the low half of 8 bytes.
    files.scales = input(fmt::format("matrix_dequant_scale{}_{}", which, pe_), DType::kFloat32,
                         {experts, outputs, flags_.data_type == 2 ? 2 : 1});
  }
  return files;
}

RawFile MoeFiles::golden() const {
  return {folder_ / fmt::format("unpermuted_token_{}.bin", pe_), DType::kFloat32, {flags_.tokens, flags_.hidden}};
}

void MoeFiles::check() const {
  for (const RawFile& file : {x_, ids_, weights_, gate_up_.data, down_.data}) file.check();
  for (const std::optional<RawFile>& scales : {gate_up_.scales, down_.scales}) {
    if (scales) scales->check();
  }
  if (!flags_.job.no_verify && golden().exists()) golden().check();
}

MoeInputs MoeFiles::read() const { return {x_.read(), ids_.read(), weights_.read(), read(gate_up_), read(down_)}; }

MoeInputs::Matrices MoeFiles::read(const MatrixFiles& files) const {
  MoeInputs::Matrices matrices{files.data.read(), {}, flags_.trans_b};
  if (flags_.weight_nz) matrices.data = from_panels(matrices.data, files.shape);
  if (!files.scales) return matrices;
  const Dims& shape = files.scales->shape;
  const Array stored = files.scales->read();
  matrices.scales = Array(DType::kFloat32, {shape[0], shape[1]});
  for (int64_t i = 0; i < matrices.scales.count(); ++i)
    matrices.scales.data<float>()[i] = stored.data<float>()[i * shape[2]];
  return matrices;
}

}  // namespace symfuse::cli
