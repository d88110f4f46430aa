#include "backend/gpu/feeder.h"

#include <algorithm>
#include <future>

#include <fmt/core.h>

#include "backend/finally.h"
#include "backend/gpu/load.h"
#include "backend/gpu/stopwatch.h"
#include "backend/selection.h"
#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

/// The tokens and their sums.
struct Batch {
  explicit Batch(const MoeBlock& block)
      : context(ggml_init({2 * ggml_tensor_overhead(), nullptr, /*no_alloc=*/true})),
        x(ggml_dup_tensor(context.get(), block.out)),
        sum(ggml_dup_tensor(context.get(), block.out)) {}

  ggml_context_ptr context;
  ggml_tensor* x;
  ggml_tensor* sum;
};

void grow(ggml_backend_buffer_ptr& buffer, ggml_backend_buffer_type_t type, std::size_t bytes) {
  if (buffer && ggml_backend_buffer_get_size(buffer.get()) >= bytes) return;
  buffer.reset();
  buffer.reset(ggml_backend_buft_alloc_buffer(type, bytes));
  if (!buffer)
    throw Feeder::NoRoom(fmt::format("{} has no room for {}", ggml_backend_buft_name(type), in_mebibytes(bytes)));
}

}  // namespace

void Feeder::Progress::raise(std::size_t count) {
  const std::lock_guard lock(mutex_);
  count_ = count;
  changed_.notify_one();
}

bool Feeder::Progress::wait_for(std::size_t count) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return count_ >= count; });
  return count_ != kAbandoned;
}

bool Feeder::can_multiply(ggml_backend_dev_t device, const MoeBlock& block) {
  const Batch batch(block);
  const Expert expert{0, {{0, 1}}};
  const LoadGraph load(block, {&expert, 1}, nullptr, batch.x, batch.sum);
  return ggml_is_contiguous(block.x) && std::ranges::all_of(nodes_of(*load.graph()), [&](const ggml_tensor* node) {
           return ggml_backend_dev_supports_op(device, node);
         });
}

void Feeder::open() {
  for (ggml_backend_ptr* const stream : {&link_, &cores_}) {
    if (!*stream) stream->reset(ggml_backend_dev_init(device_, nullptr));
    if (!*stream) throw NoRoom(fmt::format("{} gives no further stream", ggml_backend_dev_name(device_)));
  }
  for (Lane& lane : lanes_) {
    if (!lane.on_gpu) lane.on_gpu.reset(ggml_gallocr_new(ggml_backend_dev_buffer_type(device_)));
  }
}

std::byte* Feeder::grow_pinned(ggml_backend_buffer_ptr& buffer, int64_t bytes) {
  ggml_backend_buffer_type* const pinned = ggml_backend_dev_host_buffer_type(device_);
  grow(buffer, pinned != nullptr ? pinned : ggml_backend_cpu_buffer_type(), bytes);
  return static_cast<std::byte*>(ggml_backend_buffer_get_base(buffer.get()));
}

const float* Feeder::multiply(const Task& task, Rates& rates, const Fill& fill) {
  const MoeBlock& block = task.block;
  const std::span<const Experts> loads = task.loads;
  open();
  const int64_t load_bytes = std::ssize(std::ranges::max(loads, {}, &Experts::size)) * Sizes(block).expert_bytes;
  std::array<std::byte*, kBuffersForLoads> pinned{};
  for (std::size_t i = 0; i < lanes_.size(); ++i) pinned[i] = grow_pinned(lanes_[i].pinned, load_bytes);
  auto* const sums = static_cast<float*>(task.is_all ? block.out->data : grow_pinned(sums_, span_of(*block.out).bytes));

  filled_.reset();
  sent_.reset();
  std::future<void> feeding = std::async(std::launch::async, [&] { feed(task, sums, rates); });
  try {
    for (std::size_t i = 0; i < loads.size(); ++i) {
      if (i >= lanes_.size() && !sent_.wait_for(i + 1 - lanes_.size())) break;
      fill(i, pinned[i % lanes_.size()], [&] { filled_.raise(i + 1); });
    }
  } catch (...) {
    filled_.abandon();
    throw;
  }
  feeding.get();
  return sums;
}

/// Gives the sums a place and clears them. The tokens are sent too, unless the GPU has them.
void Feeder::place(const Task& task, ggml_tensor* x, ggml_tensor* sum) {
  ggml_backend_buffer_type* const type = ggml_backend_dev_buffer_type(device_);
  const std::size_t bytes =
      GGML_PAD(ggml_backend_buft_get_alloc_size(type, sum), ggml_backend_buft_get_alignment(type));
  grow(batch_, type, task.x_on_gpu != nullptr ? bytes : 2 * bytes);
  ggml_backend_buffer_clear(batch_.get(), 0);
  ggml_tallocr places = ggml_tallocr_new(batch_.get());
  ggml_tallocr_alloc(&places, sum);
  if (task.x_on_gpu != nullptr) {
    ggml_backend_tensor_alloc(task.x_on_gpu->buffer, x, task.x_on_gpu->data);
  } else {
    ggml_tallocr_alloc(&places, x);
    ggml_backend_tensor_set(x, task.block.x->data, 0, ggml_nbytes(x));
  }
}

void Feeder::feed(const Task& task, float* sums, Rates& rates) {
  const MoeBlock& block = task.block;
  const std::span<const Experts> loads = task.loads;
  const Batch batch(block);
  std::array<std::optional<LoadGraph>, kBuffersForLoads> graphs;
  const Finally stop([&] {
    ggml_backend_synchronize(cores_.get());
    sent_.abandon();
  });
  place(task, batch.x, batch.sum);

  double sending = 0;
  int64_t sent_bytes = 0;
  for (std::size_t i = 0; i < loads.size(); ++i) {
    const Lane& lane = lanes_[i % lanes_.size()];
    const auto* const weights = static_cast<const std::byte*>(ggml_backend_buffer_get_base(lane.pinned.get()));
    const LoadGraph& load = graphs[i % lanes_.size()].emplace(block, loads[i], weights, batch.x, batch.sum);
    // By itself, the allocator takes a graph with as many nodes as the last for the same graph.
    if (!ggml_gallocr_reserve(lane.on_gpu.get(), load.graph()) ||
        !ggml_gallocr_alloc_graph(lane.on_gpu.get(), load.graph()))
      throw NoRoom(fmt::format("{} has no room for a load of experts", ggml_backend_dev_name(device_)));
    if (!filled_.wait_for(i + 1)) return;
    sending += seconds_of([&] {
      sent_bytes += load.send(link_.get());
      ggml_backend_synchronize(link_.get());
    });
    sent_.raise(i + 1);

    ggml_backend_synchronize(cores_.get());  // The other lane's memory on the GPU is free after this.
    const bool is_last = i + 1 == loads.size();
    const double multiplying = seconds_of([&] {
      const auto compute = is_last ? ggml_backend_graph_compute : ggml_backend_graph_compute_async;
      if (const ggml_status status = compute(cores_.get(), load.graph()); status != GGML_STATUS_SUCCESS) {
        throw std::runtime_error(fmt::format("{} failed to multiply {}: {}", ggml_backend_dev_name(device_),
                                             block.stacks[0]->name, ggml_status_to_string(status)));
      }
    });
    if (is_last) rates.gpu.note(multiplying, Sizes(block).work(loads[i]));
  }
  rates.link.note(sending, static_cast<double>(sent_bytes));
  ggml_backend_tensor_get_async(cores_.get(), batch.sum, sums, 0, ggml_nbytes(batch.sum));
}

}  // namespace symfuse::llama
