#include "compat/matmul_files.h"

#include <fmt/core.h>

namespace symfuse::cli {

MatmulFiles::MatmulFiles(const std::filesystem::path& folder, const MatmulFlags& flags, const MatmulShape& shape,
                         int pe, int pes)
    : golden_{folder / "golden.bin", DType::kFloat32, {shape.m, shape.n}} {
  if (flags.op == MatmulFlags::Operator::kAllGather) golden_.shape = {pes, pes * shape.m, shape.n};
  const auto add = [&](const char* name, DType type, const Dims& dims) {
    inputs_.push_back({folder / fmt::format("pe_{}_{}.bin", pe, name), type, dims});
  };
  add("a", flags.type, stored_shape(shape.m, shape.k, flags.trans_a));
  add("b", flags.type, stored_shape(shape.k, shape.n, flags.trans_b));
  if (flags.type != DType::kInt8) return;
  add("a_scales", DType::kFloat32, {shape.m});
  add("b_scales", DType::kFloat32, {shape.n});
}

void MatmulFiles::check(bool with_golden) const {
  for (const RawFile& file : inputs_) file.check();
  if (with_golden && golden_.exists()) golden_.check();
}

MatmulInputs MatmulFiles::read() const {
  const auto read = [&](std::size_t index) { return index < inputs_.size() ? inputs_[index].read() : Array(); };
  return {read(0), read(1), read(2), read(3)};
}

}  // namespace symfuse::cli
