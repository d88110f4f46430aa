#pragma once

#include <functional>

#include "harness.h"

namespace bench {

/// Gives oneDNN this PE's threads and instruction set. Call it before anything else here.
void configure_onednn(const symfuse::Team& world);

/// Without these instructions, oneDNN's bf16 is missing or slower than its fp32.
inline bool has_bf16_products(const symfuse::Team& world) {
  return world.isa() == "avx512bf16" || world.isa() == "amx";
}

/// Two ways to ask oneDNN for a GEMM. On AVX2 only the second keeps its weights packed, and it is often the faster.
enum class Primitive { kMatmul, kConvolution };

/// A [rows, depth] by [depth, columns] product on random data, with the weights in the layout that oneDNN prefers.
/// `type` is fp32, bf16, or int8 for u8 x s8 with int32 sums.
std::function<void()> onednn_gemm(Primitive primitive, symfuse::DType type, int64_t rows, int64_t depth,
                                  int64_t columns);

/// c = a b, all fp32 and row-major.
void onednn_sgemm(float* c, const float* a, const float* b, int64_t rows, int64_t depth, int64_t columns);

/// The same with the matmul primitive, on contiguous matrices of fp32 or bf16 that outlive the function.
std::function<void()> onednn_matmul(const symfuse::TensorView& c, const symfuse::TensorView& a,
                                    const symfuse::TensorView& b);

}  // namespace bench
