// The steps around the MoE layer's GEMMs. A block takes a row, and a thread four of its elements at a time: the
// library's own rows are padded and aligned for that, while the caller's are read and written one element at a time.

#include "kernels/cuda/block.cuh"
#include "kernels/cuda/device.cuh"

namespace symfuse::detail::cuda {
namespace {

constexpr int kLanes = 4;

template <class T>
struct alignas(kLanes * sizeof(T)) Quad {
  T lane[kLanes];
};
using Floats = Quad<float>;

/// Calls `body` with the first of each four columns that are this thread's.
template <class Body>
__device__ void for_each_quad(int64_t width, Body body) {
  for (int64_t column = int64_t{kLanes} * threadIdx.x; column < width; column += kLanes * kThreads) body(column);
}

template <class T, class Lane>
__device__ Quad<T> make_quad(Lane lane) {
  return {{lane(0), lane(1), lane(2), lane(3)}};
}

__device__ Floats load_quad(const void* row, DType type, int64_t column) {
  if (type == DType::kFloat32) return at<Floats>(row, column / kLanes);
  const auto bits = at<Quad<std::uint16_t>>(row, column / kLanes);
  return make_quad<float>([&](int i) { return widen(bits.lane[i], type); });
}

__device__ void store_quad(void* row, DType type, int64_t column, const Floats& values) {
  if (type == DType::kFloat32) {
    at<Floats>(row, column / kLanes) = values;
  } else {
    at<Quad<std::uint16_t>>(row, column / kLanes) =
        make_quad<std::uint16_t>([&](int i) { return narrow(values.lane[i], type); });
  }
}

/// Quantizes a row that `first_look` and then `second_look` give, four values at a time, and returns its scale.
template <class First, class Second>
__device__ float quantize(std::byte* out, int64_t width, First first_look, Second second_look) {
  uint32_t largest = 0;  // Magnitudes order like their bits, with NaN on top, so an integer maximum never loses a NaN.
  for_each_quad(width, [&](int64_t column) {
    for (const float value : first_look(column).lane) largest = Larger()(largest, __float_as_uint(value) & 0x7fffffffU);
  });
  const float step = __uint_as_float(reduce_block<kThreads>(largest, Larger())) / 127;
  const float scale = step == 0 ? 1 : step;
  for_each_quad(width, [&](int64_t column) {
    const Floats values = second_look(column);
    at<Quad<std::int8_t>>(out, column / kLanes) = make_quad<std::int8_t>([&](int i) {
      // The clamp catches NaN, and the error of a subnormal scale.
      return static_cast<std::int8_t>(rintf(fminf(fmaxf(values.lane[i] / scale, -127.F), 127.F)));
    });
  });
  return scale;
}

__global__ void encode_rows(task::EncodeRows task) {
  const int64_t width = task::padded(task.width);
  for (int64_t index = blockIdx.x; index < task.count; index += gridDim.x) {
    const task::RowMove row = task.rows[index];
    const auto read = [&](int64_t column) {
      return make_quad<float>(
          [&](int i) { return column + i < task.width ? load(row.from, task.type, (column + i) * task.step) : 0.F; });
    };
    if (task.quantize) {
      const float scale = quantize(row.to, width, read, read);
      if (threadIdx.x == 0) *row.scale = scale;
    } else {
      for_each_quad(width, [&](int64_t column) { store_quad(row.to, task.type, column, read(column)); });
    }
  }
}

__global__ void gather_tokens(task::GatherTokens task) {
  using Words = Quad<uint32_t>;
  for (int64_t index = blockIdx.x; index < task.count; index += gridDim.x) {
    const std::byte* const token = task.rows[index].token;
    for (int64_t i = threadIdx.x; i < task.row_bytes / int64_t{sizeof(Words)}; i += kThreads)
      at<Words>(task.out + index * task.row_bytes, i) = token != nullptr ? at<Words>(token, i) : Words{};
  }
}

/// To 11 significant bits, nearest even: fp16's precision without its overflow.
__device__ float round11(float value) {
  constexpr uint32_t kDropped = 13;
  const uint32_t bits = __float_as_uint(value);
  const uint32_t rounded = bits + ((1U << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1U);
  return value != value ? value
                        : __uint_as_float(rounded >> kDropped << kDropped);  // NOLINT(misc-redundant-expression)
}

/// One row of a GEMM's sums.
class SumRow {
 public:
  __device__ SumRow(const task::ExpertSums& from, int64_t index) : sums_(from.sums + 4 * index * from.columns) {
    if (from.column_scales == nullptr) return;
    column_scales_ = from.column_scales + from.rows[index].expert * from.columns;
    scale_ = at<float>(from.input_scales + index * from.input_bytes, 0);
  }

  __device__ std::byte* data() const { return sums_; }
  __device__ bool is_int8() const { return column_scales_ != nullptr; }

  /// Integer sums come with their scales applied, and if `rounded`, with `round11` between the two.
  __device__ Floats read(int64_t column, bool rounded) const {
    if (!is_int8()) return at<Floats>(sums_, column / kLanes);
    const auto sums = at<Quad<int32_t>>(sums_, column / kLanes);
    const auto scales = at<Floats>(column_scales_, column / kLanes);
    return make_quad<float>([&](int i) {
      const float value = static_cast<float>(sums.lane[i]) * scales.lane[i];
      return (rounded ? round11(value) : value) * scale_;
    });
  }

 private:
  std::byte* sums_;
  const float* column_scales_ = nullptr;
  float scale_ = 1;
};

/// For int8 it is computed in fp64, as on CPUs: quantizing magnifies a last-place error to a whole step.
__device__ float silu_times(float gate, float up, bool precise) {
  if (precise) return static_cast<float>(gate / (1 + exp(-double{gate})) * up);
  return gate / (1 + expf(-gate)) * up;
}

__global__ void swiglu(task::Swiglu task) {
  const int64_t width = task.from.columns / 2;
  for (int64_t index = blockIdx.x; index < task.from.count; index += gridDim.x) {
    std::byte* const out = task.out + index * task.row_bytes;
    if (task.from.rows[index].token == nullptr) {
      for_each_quad(task.row_bytes / 4, [&](int64_t word) { store_quad(out, DType::kFloat32, word, {}); });
      continue;
    }
    const SumRow row(task.from, index);
    const auto gated = [&](int64_t column) {
      const Floats gate = row.read(column, true);
      const Floats up = row.read(width + column, true);
      return make_quad<float>(
          [&](int i) { return column + i < task.width ? silu_times(gate.lane[i], up.lane[i], row.is_int8()) : 0.F; });
    };
    if (!row.is_int8()) {
      for_each_quad(width, [&](int64_t column) { store_quad(out, task.type, column, gated(column)); });
      continue;
    }
    // Until the scale is known, each thread keeps its values in the place of the sums that it has just read.
    const auto kept = [&](int64_t column) -> Floats& { return at<Floats>(row.data(), column / kLanes); };
    const float scale = quantize(
        out, width, [&](int64_t column) { return kept(column) = gated(column); }, kept);
    if (threadIdx.x == 0) at<float>(out + width, 0) = scale;
  }
}

__global__ void return_rows(task::ReturnRows task) {
  for (int64_t index = blockIdx.x; index < task.from.count; index += gridDim.x) {
    std::byte* const result = task.from.rows[index].result;
    if (result == nullptr) continue;
    const SumRow row(task.from, index);
    for_each_quad(task.from.columns,
                  [&](int64_t column) { store_quad(result, task.type, column, row.read(column, false)); });
  }
}

/// A block takes one stretch of a token, so that a few wide tokens still fill the card.
constexpr int64_t kStretch = kLanes * kThreads;

__global__ void combine(task::Combine task) {
  const int64_t stretches = ceil_div(task.width, kStretch);
  for (int64_t item = blockIdx.x; item < task.tokens * stretches; item += gridDim.x) {
    const int64_t token = item / stretches;
    const int64_t column = item % stretches * kStretch + int64_t{kLanes} * threadIdx.x;
    if (column >= task.width) continue;
    Floats sum{};
    for (int64_t slot = 0; slot < task.slots; ++slot) {
      const int64_t row = task.rows[token * task.slots + slot];
      if (row < 0) continue;
      const float weight = load(task.weights, token, slot);
      const Floats term = load_quad(task.results + row * task.result_bytes, task.out.type, column);
      sum = make_quad<float>([&](int i) { return sum.lane[i] + weight * term.lane[i]; });
    }
    for (int i = 0; i < kLanes; ++i) {
      if (column + i < task.width) store(task.out, token, column + i, sum.lane[i]);
    }
  }
}

}  // namespace

void queue(const task::EncodeRows& task, cudaStream_t stream) {
  launch(encode_rows, task.count, kThreads, stream, task);
}
void queue(const task::GatherTokens& task, cudaStream_t stream) {
  launch(gather_tokens, task.count, kThreads, stream, task);
}
void queue(const task::Swiglu& task, cudaStream_t stream) { launch(swiglu, task.from.count, kThreads, stream, task); }
void queue(const task::ReturnRows& task, cudaStream_t stream) {
  launch(return_rows, task.from.count, kThreads, stream, task);
}

void queue(const task::Combine& task, cudaStream_t stream) {
  launch(combine, task.tokens * ceil_div(task.width, kStretch), kThreads, stream, task);
}

}  // namespace symfuse::detail::cuda
