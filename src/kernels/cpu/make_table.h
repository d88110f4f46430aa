#pragma once

// Fills the table of one instruction set.

#include "kernels/cpu/activation_kernels.h"
#include "kernels/cpu/coded_kernel.h"
#include "kernels/cpu/micro_kernel.h"
#include "kernels/cpu/recurrent_kernel.h"
#include "kernels/cpu/reduce_kernels.h"
#include "kernels/cpu/stage_mover.h"

namespace symfuse::detail {
namespace {

template <class Isa, class... Dots>
constexpr CodedKernels kCodedKernels = coded_kernels<Isa, Dots...>();

template <class Isa, class Format>
constexpr FloatKernels float_kernels() {
  constexpr PackRow kPack = pack_floats<Isa, Format>;
  return {.gemm = {gemm_kernel<Isa, FloatProduct<Isa, Fp32<Isa>>>(kPack),
                   gemm_kernel<Isa, FloatProduct<Isa, Fp16<Isa>>>(kPack), gemm_kernel<Isa, Bf16Product<Isa>>(kPack)},
          .coded = &kCodedKernels<Isa, FloatDot<Isa>>,
          .widen = widen<Isa, Format>,
          .sum_floats = reduce<Fp32<Isa>, Format, ReduceOp::kSum>,
          .narrow = narrow<Isa, Format>,
          .quantize = quantize<Isa, Format>,
          .quantize_blocks = quantize_blocks<Isa, Format>,
          .weighted_sum = weighted_sum<Isa, Format, Format>,
          .weighted_sum_of_floats = weighted_sum<Isa, Fp32<Isa>, Format>};
}

/// `Int8` is the product for dense int8, and `Dots` are for coded weights with A in int8 blocks, the fastest first.
template <class Isa, class Int8, class... Dots>
constexpr KernelTable kernel_table(const char* name, const AttentionKernels& attention) {
  return {.isa = name,
          .panel_columns = Isa::kPanelVectors * Isa::kLanes,
          .floats = {float_kernels<Isa, Fp32<Isa>>(), float_kernels<Isa, Fp16<Isa>>(), float_kernels<Isa, Bf16<Isa>>()},
          .int8_gemm = gemm_kernel<Isa, Int8>(Int8::pack_row),
          .coded_int8 = &kCodedKernels<Isa, Dots...>,
          .factors = factor_kernels<Isa>(),
          .pack_stage = StageMover<Isa>::pack,
          .unpack_stage = StageMover<Isa>::unpack,
          .dequantize = dequantize<Isa, false>,
          .dequantize_round11 = dequantize<Isa, true>,
          .scale_and_shift = scale_and_shift<Isa>,
          .activations = activations<Isa>(),
          .reduce = reduce_kernels<Isa>(),
          .delta_rule = update_state<Isa, true>,
          .scan = update_state<Isa, false>,
          .attention = &attention};
}

}  // namespace
}  // namespace symfuse::detail
