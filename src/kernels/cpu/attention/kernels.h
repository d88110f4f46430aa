#pragma once

// Fills the table for one instruction set.

#include <type_traits>

#include "kernels/cpu/attention/direct.h"
#include "kernels/cpu/attention/softmax.h"
#include "kernels/cpu/micro_kernel.h"

namespace symfuse::detail {
namespace {

/// A lane holds two int16 of one column. An instruction set adds `accumulate`, and `kMostDirectQueries`: as many
/// as its registers hold sums for, beside the operands.
template <class Isa>
struct Int16Product : Int8Product<Isa, Isa::kFloatRows, 0> {
  static constexpr int kDepthPerStep = 2;
  static constexpr int kGroup = 2;
};

template <class Isa, class Row, class Pairs>
constexpr KvKernels kv_kernels() {
  using Floats = FloatProduct<Isa, Fp32<Isa>>;
  KvKernels kernels{.length = measure_lengths<Isa, Row>,
                    .peak = measure_peaks<Isa, Row>,
                    .to_floats = {pack_keys<Isa, Row, 1>, pack_values<Isa, Row, 1>},
                    .to_pairs = {},
                    .direct = {},
                    .most_direct_queries = 0,
                    .widen = widen_row<Isa, Row>};
  if constexpr (!std::is_void_v<Pairs>) {
    constexpr bool kInPairs = !std::is_same_v<Row, FloatRow<Isa, Fp32<Isa>>>;
    if constexpr (kInPairs) kernels.to_pairs = {pack_keys<Isa, Row, 2>, pack_values<Isa, Row, 2>};
    // Floats have a kernel for each number of queries, and rows of them need little converting.
    constexpr int kMost = kInPairs || Pairs::kMostDirectQueries < 8 ? Pairs::kMostDirectQueries : 8;
    kernels.most_direct_queries = kMost;
    add_direct_kernels<Isa, Row, std::conditional_t<kInPairs, Pairs, Floats>, kMost>(kernels);
  }
  return kernels;
}

/// `Pairs` is an `Int16Product`, if the instruction set has one that is faster than floats.
template <class Isa, class Pairs = void>
constexpr AttentionKernels attention_kernels() {
  AttentionKernels kernels{
      .depth_step = 2 * Isa::kLanes,
      .pairs = {},
      .rows = {kv_kernels<Isa, FloatRow<Isa, Fp32<Isa>>, Pairs>(), kv_kernels<Isa, FloatRow<Isa, Fp16<Isa>>, Pairs>(),
               kv_kernels<Isa, FloatRow<Isa, Bf16<Isa>>, Pairs>(), kv_kernels<Isa, BlockRow<Isa, 8>, Pairs>(),
               kv_kernels<Isa, BlockRow<Isa, 4>, Pairs>()},
      .read_mask = {read_mask<Isa, Fp32<Isa>>, read_mask<Isa, Fp16<Isa>>, read_mask<Isa, Bf16<Isa>>,
                    read_mask<Isa, KeptBytes<Isa>>},
      .pack_query = pack_query<Isa>,
      .weigh = weigh<Isa>,
      .blend_floats = blend<Isa, typename Isa::F32>,
      .blend_integers = blend<Isa, typename Isa::I32>,
      .normalize = normalize<Isa>};
  if constexpr (!std::is_void_v<Pairs>) kernels.pairs = gemm_kernel<Isa, Pairs>(nullptr);
  return kernels;
}

}  // namespace
}  // namespace symfuse::detail
