#include "backend/gpu/feeder.h"

#include <algorithm>

#include <fmt/core.h>

#include "backend/gpu/stopwatch.h"
#include "backend/selection.h"
#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

/// Loads differ a little in size, and pinning memory is slow.
constexpr std::size_t kGrowthStep = 4 << 20;
/// For the loads, and for the scratch memory of a stream, without which ggml ends the program.
constexpr std::size_t kLeastFreeBytes = 384 << 20;

void grow(ggml_backend_buffer_ptr& buffer, ggml_backend_buffer_type_t type, std::size_t bytes) {
  if (buffer && ggml_backend_buffer_get_size(buffer.get()) >= bytes) return;
  buffer.reset();
  buffer.reset(ggml_backend_buft_alloc_buffer(type, GGML_PAD(bytes, kGrowthStep)));
  if (!buffer)
    throw Feeder::NoRoom(fmt::format("{} has no room for {}", ggml_backend_buft_name(type), in_mebibytes(bytes)));
}

/// To wait for a whole stream would, with Vulkan, wait for the other one too.
void await(const ggml_backend_event_ptr& event) {
  if (event) ggml_backend_event_synchronize(event.get());
}

}  // namespace

Feeder::Batch::Batch(const MoeBlock& block)
    : context(ggml_init({2 * ggml_tensor_overhead(), nullptr, /*no_alloc=*/true})),
      x(ggml_dup_tensor(context.get(), block.out)),
      sum(ggml_dup_tensor(context.get(), block.out)) {}

void Feeder::Buffer::record(const ggml_backend_event_ptr& event) const {
  event ? ggml_backend_event_record(event.get(), stream.get()) : ggml_backend_synchronize(stream.get());
}

bool Feeder::can_multiply(ggml_backend_dev_t device, const MoeBlock& block) {
  const Batch batch(block);
  const Expert expert{0, {{0, 1}}};
  const LoadGraph load(block, {&expert, 1}, batch.x, batch.sum);
  return ggml_is_contiguous(block.x) && std::ranges::all_of(nodes_of(*load.graph()), [&](const ggml_tensor* node) {
           return ggml_backend_dev_supports_op(device, node);
         });
}

void Feeder::open(Buffer& buffer) const {
  if (buffer.stream) return;
  std::size_t free = 0;
  std::size_t total = 0;
  ggml_backend_dev_memory(device_, &free, &total);
  if (total > 0 && free < kLeastFreeBytes)
    throw NoRoom(fmt::format("{} has only {} free", ggml_backend_dev_name(device_), in_mebibytes(free)));
  buffer.stream.reset(ggml_backend_dev_init(device_, nullptr));
  if (!buffer.stream) throw NoRoom(fmt::format("{} gives no further stream", ggml_backend_dev_name(device_)));
  buffer.sent.reset(ggml_backend_event_new(device_));
  buffer.multiplied.reset(ggml_backend_event_new(device_));
  buffer.on_gpu.reset(ggml_gallocr_new(ggml_backend_dev_buffer_type(device_)));
}

void Feeder::begin(const MoeBlock& block, const ggml_tensor* x_on_gpu) {
  for (Buffer& buffer : buffers_) open(buffer);
  block_ = &block;
  launched_ = 0;
  const Batch& batch = batch_.emplace(block);

  ggml_backend_buffer_type* const type = ggml_backend_dev_buffer_type(device_);
  const std::size_t bytes =
      GGML_PAD(ggml_backend_buft_get_alloc_size(type, batch.sum), ggml_backend_buft_get_alignment(type));
  grow(batch_memory_, type, x_on_gpu != nullptr ? bytes : 2 * bytes);
  ggml_backend_buffer_clear(batch_memory_.get(), 0);
  ggml_tallocr places = ggml_tallocr_new(batch_memory_.get());
  ggml_tallocr_alloc(&places, batch.sum);
  if (x_on_gpu != nullptr) {
    ggml_backend_tensor_alloc(x_on_gpu->buffer, batch.x, x_on_gpu->data);
  } else {
    ggml_tallocr_alloc(&places, batch.x);
    ggml_backend_tensor_set_async(buffer_of(0).stream.get(), batch.x, block.x->data, 0, ggml_nbytes(batch.x));
  }
}

std::byte* Feeder::prepare(Experts experts) {
  const Batch& batch = batch_.value();
  next_ = std::make_unique<LoadGraph>(*block_, experts, batch.x, batch.sum);
  Buffer& buffer = buffer_of(launched_);
  await(buffer.sent);
  ggml_backend_buffer_type* const pinned = ggml_backend_dev_host_buffer_type(device_);
  grow(buffer.pinned, pinned != nullptr ? pinned : ggml_backend_cpu_buffer_type(), next_->input_bytes());
  return buffer.staging();
}

void Feeder::launch(Rates* rates) {
  Buffer& buffer = buffer_of(launched_);
  ggml_backend* const stream = buffer.stream.get();
  // The memory of this buffer's last load may move now. A step that is timed must not queue behind others.
  rates != nullptr ? wait() : await(buffer.multiplied);
  buffer.load = std::move(next_);
  const LoadGraph& load = *buffer.load;
  // By itself, the allocator takes a graph with as many nodes as the last for the same graph.
  if (!ggml_gallocr_reserve(buffer.on_gpu.get(), load.graph()) ||
      !ggml_gallocr_alloc_graph(buffer.on_gpu.get(), load.graph()))
    throw NoRoom(fmt::format("{} has no room for a load of experts", ggml_backend_dev_name(device_)));

  const double sending = seconds_of([&] {
    load.send(stream, buffer.staging());
    buffer.record(buffer.sent);
    if (rates != nullptr) wait();
  });
  // All loads add to the same sums, in their order.
  if (const Buffer& before = buffer_of(launched_ - 1); launched_ > 0 && before.multiplied)
    ggml_backend_event_wait(stream, before.multiplied.get());
  const double multiplying = seconds_of([&] {
    multiply(stream, load);
    buffer.record(buffer.multiplied);
    if (rates != nullptr) wait();
  });
  ++launched_;

  if (rates == nullptr) return;
  rates->link.note(sending, static_cast<double>(load.input_bytes()));
  rates->gpu.note(multiplying, Sizes(*block_).work(load.experts()));
}

/// Some back ends throw, and others return a status.
void Feeder::multiply(ggml_backend_t stream, const LoadGraph& load) const try {
  const ggml_status status = ggml_backend_graph_compute_async(stream, load.graph());
  if (status != GGML_STATUS_SUCCESS) throw std::runtime_error(ggml_status_to_string(status));
} catch (const std::exception& error) {
  throw std::runtime_error(fmt::format("{} failed to multiply {}: {}", ggml_backend_dev_name(device_),
                                       block_->stacks[0]->name, error.what()));
}

void Feeder::fetch_sums() {
  const ggml_tensor* const sum = batch_.value().sum;
  ggml_backend_tensor_get_async(buffer_of(launched_ - 1).stream.get(), sum, block_->out->data, 0, ggml_nbytes(sum));
}

void Feeder::wait() {
  for (const Buffer& buffer : buffers_) {
    if (buffer.stream) ggml_backend_synchronize(buffer.stream.get());
  }
}

}  // namespace symfuse::llama
