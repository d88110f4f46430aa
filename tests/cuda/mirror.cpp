// Runs the CPU's tests of the operators on a GPU, from the same object files. This program defines the operators
// itself, ahead of the library: each copies its arrays to the GPU as they are, with their strides, gaps, overlaps and
// misalignments, calls the library's operator there on a stream of its own, and copies the outputs back.

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <optional>

#include "cuda/gpu.h"

namespace symfuse {
namespace test {

bool mirroring = false;

std::atomic<int>& mirrored_calls() {
  // PEs may be forked.
  static auto* const count =
      new (::mmap(nullptr, sizeof(std::atomic<int>), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))
          std::atomic<int>;
  return *count;
}

namespace {

/// The library's definition of the function that calls this, which therefore must not be inlined.
[[gnu::noinline]] void* original() {
  Dl_info caller{};
  ::dladdr(__builtin_return_address(0), &caller);
  return ::dlsym(RTLD_NEXT, caller.dli_sname);
}

/// All of the operators take class arguments by reference.
template <class T>
using Parameter = std::conditional_t<std::is_class_v<T>, const T&, T>;

template <class Result = void, class... Arguments>
Result call(void* function, const Arguments&... arguments) {
  return reinterpret_cast<Result (*)(Parameter<Arguments>...)>(function)(arguments...);
}

struct Extent {
  std::byte* begin;
  std::byte* end;
  std::byte* on_gpu = nullptr;
};

/// Nothing for an empty view, or one that an operator is to refuse.
std::optional<Extent> extent_of(const ConstTensorView& view) {
  if (view.data() == nullptr || view.strides().rank() != view.rank()) return std::nullopt;
  auto* const data = static_cast<std::byte*>(const_cast<void*>(view.data()));
  Extent extent{data, data + size_of(view.dtype())};
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.size(axis) <= 0 || view.size(axis) > int64_t{1} << 40) return std::nullopt;
    (view.stride(axis) < 0 ? extent.begin : extent.end) +=
        (view.size(axis) - 1) * view.stride(axis) * size_of(view.dtype());
  }
  return extent;
}

/// Points views at copies on the GPU while it lives.
class Mirror {
 public:
  Mirror(int pe, const std::vector<TensorView*>& outputs, const std::vector<ConstTensorView*>& inputs, Stream* stream) {
    if (!mirroring) return;
    ++mirrored_calls();
    card_.emplace(pe);
    if (stream != nullptr) *stream = card_->stream();
    for (const TensorView* view : outputs) include(outputs_, *view);
    copies_ = outputs_;
    for (const ConstTensorView* view : inputs) include(copies_, *view);
    upload();
    for (TensorView* view : outputs) move(*view);
    for (ConstTensorView* view : inputs) move(*view);
  }
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;

  ~Mirror() {
    for (const Extent& output : outputs_) card_->copy(output.begin, on_gpu(output.begin), output.end - output.begin);
  }

  Device device() const { return card_ ? card_->device() : Device(); }

 private:
  static void include(std::vector<Extent>& extents, const ConstTensorView& view) {
    if (const std::optional<Extent> extent = extent_of(view)) extents.push_back(*extent);
  }

  void upload() {
    std::ranges::sort(copies_, {}, &Extent::begin);
    std::vector<Extent> merged;
    for (const Extent& extent : copies_) {
      if (merged.empty() || merged.back().end <= extent.begin) merged.push_back(extent);
      merged.back().end = std::max(merged.back().end, extent.end);
    }
    for (Extent& copy : copies_ = merged) {
      const auto skew = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(copy.begin) % 16);
      copy.on_gpu = card_->allocate(skew + (copy.end - copy.begin)) + skew;
      card_->copy(copy.on_gpu, copy.begin, copy.end - copy.begin);
    }
  }

  std::byte* on_gpu(const void* host) const {
    const auto copy = std::ranges::find_if(copies_, [&](const Extent& extent) { return host < extent.end; });
    return copy->on_gpu + (static_cast<const std::byte*>(host) - copy->begin);
  }

  template <class View>
  void move(View& view) const {
    view =
        View(extent_of(view) ? on_gpu(view.data()) : nullptr, view.dtype(), view.shape(), view.strides()).on(device());
  }

  std::optional<Card> card_;
  std::vector<Extent> outputs_;
  std::vector<Extent> copies_;
};

int pe_of(const Team& team) { return team.job_pe(team.pe()); }

/// Of the latest layer that this thread made.
thread_local int layer_pe = 0;

template <class Options, class... Root>
void collective(void* function, const Team* team, TensorView out, ConstTensorView in, Options options, Root... root) {
  const Mirror mirror(pe_of(*team), {&out}, {&in}, &options.stream);
  call(function, team, out, in, root..., options);
}

template <class B, class Options>
// NOLINTNEXTLINE(performance-unnecessary-value-param): the mirror moves b, if it is a view.
void matmul(void* function, const Team& team, TensorView out, ConstTensorView a, B b, Options options) {
  std::vector<TensorView*> outputs{&out};
  std::vector<ConstTensorView*> inputs{&a, &options.a_scales, &options.b_scales};
  if constexpr (std::is_same_v<B, ConstTensorView>) inputs.push_back(&b);
  if constexpr (std::is_same_v<Options, AllGatherMatmulOptions>) outputs.push_back(&options.gathered);
  const Mirror mirror(pe_of(team), outputs, inputs, &options.stream);
  call(function, team, out, a, b, options);
}

}  // namespace
}  // namespace test

using namespace test;

void Team::all_gather(const TensorView& out, const ConstTensorView& in, const AllGatherOptions& options) const {
  collective(original(), this, out, in, options);
}
void Team::all_to_all(const TensorView& out, const ConstTensorView& in, const AllToAllOptions& options) const {
  collective(original(), this, out, in, options);
}
void Team::reduce_scatter(const TensorView& out, const ConstTensorView& in, const ReduceScatterOptions& options) const {
  collective(original(), this, out, in, options);
}
void Team::all_reduce(const TensorView& out, const ConstTensorView& in, const ReduceOptions& options) const {
  collective(original(), this, out, in, options);
}
void Team::reduce(const TensorView& out, const ConstTensorView& in, int root, const ReduceOptions& options) const {
  collective(original(), this, out, in, options, root);
}

void Team::broadcast(const TensorView& data, int root, const BroadcastOptions& options) const {
  TensorView moved = data;
  BroadcastOptions own = options;
  const Mirror mirror(pe_of(*this), {&moved}, {}, &own.stream);
  call(original(), this, moved, root, own);
}

#define SYMFUSE_MIRROR_MATMUL(name, B, Options)                                                                      \
  void name(const Team& team, const TensorView& out, const ConstTensorView& a, const B& b, const Options& options) { \
    matmul(original(), team, out, a, b, options);                                                                    \
  }
SYMFUSE_MIRROR_MATMUL(matmul_reduce_scatter, ConstTensorView, MatmulOptions)
SYMFUSE_MIRROR_MATMUL(matmul_reduce_scatter, PackedMatrix, MatmulOptions)
SYMFUSE_MIRROR_MATMUL(matmul_all_reduce, ConstTensorView, MatmulOptions)
SYMFUSE_MIRROR_MATMUL(matmul_all_reduce, PackedMatrix, MatmulOptions)
SYMFUSE_MIRROR_MATMUL(all_gather_matmul, ConstTensorView, AllGatherMatmulOptions)
SYMFUSE_MIRROR_MATMUL(all_gather_matmul, PackedMatrix, AllGatherMatmulOptions)

PackedMatrix::PackedMatrix(const Team& team, const ConstTensorView& b, const PackOptions& options) {
  ConstTensorView moved = b;
  const Mirror mirror(pe_of(team), {}, {&moved}, nullptr);
  call(original(), this, team, moved, options);
}

PackedMatrix PackedMatrix::from_weight(const Team& team, const Weight& weight, const PackOptions& options) {
  Weight moved = weight;
  const Mirror mirror(pe_of(team), {}, {&moved.data, &moved.scales}, nullptr);
  return call<PackedMatrix>(original(), team, moved, options);
}

/// `MoeLayer`'s constructor, which cannot be written as one without its private class.
SYMFUSE_API void make_layer(MoeLayer* layer, const Team& team, const MoeConfig& config, const MoeWeights& weights) asm(
    "_ZN7symfuse8MoeLayerC1ERKNS_4TeamERKNS_9MoeConfigERKNS_10MoeWeightsE");

void make_layer(MoeLayer* layer, const Team& team, const MoeConfig& config, const MoeWeights& weights) {
  MoeWeights moved = weights;
  const Mirror mirror(layer_pe = pe_of(team), {},
                      {&moved.gate_up.data, &moved.gate_up.scales, &moved.down.data, &moved.down.scales}, nullptr);
  call(original(), layer, team, config, moved);
}

const MoeStats& MoeLayer::forward(const TensorView& out, const ConstTensorView& x, const ConstTensorView& expert_ids,
                                  const ConstTensorView& expert_weights, const MoeOptions& options) {
  TensorView result = out;
  ConstTensorView in[] = {x, expert_ids, expert_weights};
  MoeOptions own = options;
  const Mirror mirror(layer_pe, {&result}, {&in[0], &in[1], &in[2]}, &own.stream);
  return call<const MoeStats&>(original(), this, result, in[0], in[1], in[2], own);
}

void topk(const TensorView& values, const TensorView& indices, const ConstTensorView& scores, std::int64_t k,
          const TopkOptions& options) {
  TensorView out[] = {values, indices};
  ConstTensorView in = scores;
  TopkOptions own = options;
  const Mirror mirror(0, {&out[0], &out[1]}, {&in, &own.labels}, &own.stream);
  call(original(), out[0], out[1], in, k, own);
}

void route(const TensorView& expert_ids, const TensorView& expert_weights, const ConstTensorView& logits,
           std::int64_t k, const RouteOptions& options) {
  TensorView out[] = {expert_ids, expert_weights};
  ConstTensorView in = logits;
  RouteOptions own = options;
  const Mirror mirror(0, {&out[0], &out[1]}, {&in, &own.bias}, &own.stream);
  call(original(), out[0], out[1], in, k, own);
}

}  // namespace symfuse
