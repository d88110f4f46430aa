// The operators for gpu.py, which loads this beside PyTorch and so needs no package built for its Python.

#include <cstdio>
#include <optional>

#include <symfuse/symfuse.h>

using namespace symfuse;

/// A contiguous or strided tensor. Mirrored in gpu.py.
struct Tensor {
  void* data;
  std::int64_t dtype;
  std::int64_t gpu;  ///< -1 for the CPU.
  std::int64_t rank;
  std::int64_t shape[3];
  std::int64_t strides[3];

  TensorView view() const {
    const auto dims = [&](const std::int64_t* values) { return Dims(std::span(values, rank)); };
    return TensorView(data, static_cast<DType>(dtype), dims(shape), dims(strides))
        .on(gpu < 0 ? Device() : Device::cuda(static_cast<int>(gpu)));
  }
};

namespace {

/// Never destroyed: at exit CUDA may have gone first.
struct State {
  Team world = init({.pes = 1, .bind = false});
  std::optional<MoeLayer> layers[2];
};

State& state() {
  static State& only = *new State;
  return only;
}

template <class Body>
int guarded(Body body) {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

}  // namespace

// All run on the default stream, and return 0 or print why not.
extern "C" {

SYMFUSE_API int make_layer(const Tensor* gate_up, const Tensor* down, int int8) {
  return guarded([&] {
    const MoeConfig config{.num_experts = down->shape[0],
                           .hidden_size = down->shape[1],
                           .intermediate_size = down->shape[2],
                           .dtype = static_cast<DType>(down->dtype),
                           .quantize = int8 != 0 ? Quantization::kInt8 : Quantization::kNone,
                           .arithmetic = Arithmetic::kNarrow};
    state().layers[int8].emplace(state().world, config, MoeWeights{{gate_up->view()}, {down->view()}});
  });
}

SYMFUSE_API int run_layer(const Tensor* out, const Tensor* x, const Tensor* ids, const Tensor* weights, int int8) {
  return guarded([&] { state().layers[int8].value().forward(out->view(), x->view(), ids->view(), weights->view()); });
}

SYMFUSE_API int run_matmul(const Tensor* out, const Tensor* a, const Tensor* b) {
  return guarded([&] { matmul_reduce_scatter(state().world, out->view(), a->view(), b->view()); });
}

SYMFUSE_API int run_topk(const Tensor* values, const Tensor* indices, const Tensor* scores) {
  return guarded([&] { topk(values->view(), indices->view(), scores->view(), values->shape[1]); });
}
}
