// Packed GGUF matrices, read back.

#include <symfuse/grouped.h>
#include <symfuse/linear.h>

#include "support/jobs.h"
#include "support/properties.h"
#include "support/weights.h"

namespace symfuse::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<Scheme> gguf_schemes() {
  std::vector<Scheme> schemes = all_schemes();
  std::erase_if(schemes, [](const Scheme& scheme) { return scheme.bits > 0; });
  return schemes;
}

/// The bits of their values. Some types can spell one value in two ways.
auto values_of(const std::string& format, const void* blocks, int64_t rows, int64_t row_bytes) {
  const Weight weight{.data = {blocks, DType::kUInt8, {rows, row_bytes}}, .format = format};
  Values values(DType::kFloat32, shape_of(weight));
  dequantize(values.view(), weight);
  return values.bytes();
}

TEST(Unpack, AnyRowsOfAnyTypeComeBackWithTheirValues) {
  for (const std::string_view isa : machine_info().isas) {
    const Team world = init({.pes = 1, .threads = 2, .isa = std::string(isa)});
    check_property(6, [&] {
      std::mt19937_64 random(draw(0, 1 << 30));
      const int64_t outputs = draw(1, 150);
      const int64_t inputs = draw(1, 700);
      const int64_t first = draw<int64_t>(0, outputs - 1);
      const int64_t rows = draw<int64_t>(1, outputs - first);
      for (const Scheme& scheme : gguf_schemes()) {
        const RandomWeight stack(scheme, {2, outputs, scheme.inputs_from(inputs)}, random);
        const ConstTensorView blocks = stack.matrix(1).data;
        const int64_t bytes = blocks.size(1);
        for (const bool quantized : {false, true}) {
          Values out(DType::kUInt8, {rows, bytes});
          GroupedMatmul(world, stack.weight(), {.quantize_activations = quantized}).unpack(out.view(), 1, first);
          RC_LOG() << scheme << '\n';
          RC_ASSERT(
              values_of(scheme.format, out.at(0), rows, bytes) ==
              values_of(scheme.format, static_cast<const std::byte*>(blocks.data()) + first * bytes, rows, bytes));
        }
      }
    });
  }
}

TEST(Unpack, EachPeOfALinearHasItsOwnRowsAndTouchesNothingBetweenThem) {
  std::mt19937_64 random(3);
  const RandomWeight stack({"q4_k"}, {1, 200, 256}, random);
  const auto* const blocks = static_cast<const std::uint8_t*>(stack.weight().data.data());
  run_threads(2, [&](Team& world) {
    const Linear layer(world, stack.matrix(0));
    const RowRange own = local_rows(world, 200, Placement::sliced());
    std::vector<std::uint8_t> out(own.count * 150, 7);
    std::vector<std::uint8_t> want = out;
    for (int64_t row = 0; row < own.count; ++row) std::copy_n(blocks + (own.first + row) * 144, 144, &want[row * 150]);
    const TensorView rows(out.data(), {own.count, 144}, {150, 1});
    layer.unpack(rows, own.first);
    EXPECT_EQ(out, want);
    for (const int64_t first : {own.first - 1, own.first + 1})
      EXPECT_THAT([&] { layer.unpack(rows, first); }, ThrowsMessage<Error>(HasSubstr("this PE holds")));
  });
}

TEST(Unpack, SaysWhatIsWrong) {
  const Team world = init({.pes = 1});
  std::mt19937_64 random(4);
  Values out(DType::kUInt8, {3, 17});
  const auto unpack = [&](const Scheme& scheme, int64_t expert) {
    return [&, scheme, expert] {
      GroupedMatmul(world, RandomWeight(scheme, {1, 3, 32}, random).weight()).unpack(out.view(), expert);
    };
  };
  EXPECT_THAT(unpack({"mxfp4"}, 1), ThrowsMessage<Error>(HasSubstr("expert is 1, and there are 1")));
  EXPECT_THAT(unpack({"q4_0"}, 0), ThrowsMessage<Error>(HasSubstr("[3, 18]")));
  EXPECT_THAT(unpack({"mxfp4", 4, 32}, 0), ThrowsMessage<Error>(HasSubstr("came as a GGUF type")));
}

}  // namespace
}  // namespace symfuse::test
