// A back end for ggml that stands in for a GPU. Like CUDA's, it has memory that ggml takes for foreign, pinned buffers,
// streams and events, and it asks for products of 32 tokens or more. GGML_BACKEND_PATH loads it. Its variables:
//
//   PACED_GPU_COUNT    of devices, by default 1
//   PACED_GPU_MEMORY   the bytes that each has
//   PACED_GPU_LOG      a file, for lines of JSON
//   PACED_GPU_FAULT    "memory": no buffer can be had once a graph has run; "compute": products by experts fail
//   PACED_GPU_LINK     bytes a second, in each direction
//   PACED_GPU_SPEED    operations a second, in products
//   PACED_GPU_SKEW     the standard deviation of the logarithms of the experts' popularity
//
// Without a link it computes on ggml's CPU kernels, and delays each transfer for as long as a GPU might. With one it
// sleeps where a GPU would work, and takes no time from the cores: it computes nothing, and routes tokens at random.

#include <ggml-backend-impl.h>
#include <ggml-cpp.h>
#include <ggml-impl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

std::string text_of(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

double number_of(const char* name, double otherwise) {
  return text_of(name).empty() ? otherwise : std::stod(text_of(name));
}

struct Settings {
  double memory = number_of("PACED_GPU_MEMORY", 1e12);
  double link = number_of("PACED_GPU_LINK", 0);
  double speed = number_of("PACED_GPU_SPEED", 1e18);
  double skew = number_of("PACED_GPU_SKEW", 0);
  std::string fault = text_of("PACED_GPU_FAULT");
  std::FILE* log = std::fopen(text_of("PACED_GPU_LOG").empty() ? "/dev/null" : text_of("PACED_GPU_LOG").c_str(), "a");
};

const Settings& settings() {
  static const Settings only;
  return only;
}

bool computes() { return settings().link == 0; }
bool fails(std::string_view what) { return settings().fault == what; }

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

/// A sleep overshoots by longer than a GPU takes to answer, so the end is spun.
void wait_until(double time) {
  constexpr double kOvershoot = 100e-6;
  std::this_thread::sleep_for(std::chrono::duration<double>(time - now() - kOvershoot));
  while (now() < time) continue;
}

/// Something that does one thing at a time: a direction of the link, or the cores.
class Engine {
 public:
  /// Returns when the work will have ended.
  double book(double earliest, double seconds) {
    const std::lock_guard lock(mutex_);
    return free_ = std::max({free_, earliest, now()}) + seconds;
  }

 private:
  std::mutex mutex_;
  double free_ = 0;
};

struct Gpu {
  std::string name;
  ggml_backend_device device{};
  ggml_backend_buffer_type memory{};
  ggml_backend_buffer_type pinned{};
  std::atomic<std::size_t> used = 0;
  std::atomic<bool> has_worked = false;
  Engine up;
  Engine down;
  Engine cores;

  static Gpu& of(ggml_backend_dev_t device) { return *static_cast<Gpu*>(device->context); }
  static Gpu& of(ggml_backend_buffer_t buffer) { return of(buffer->buft->device); }
};

/// Routes must arrive even where nothing is computed. Returns when the transfer will have ended.
double transfer(Engine& way, double earliest, const ggml_tensor& tensor, void* to, const void* from, std::size_t size) {
  if (computes() || tensor.type == GGML_TYPE_I32) std::memcpy(to, from, size);
  return computes() ? 0 : way.book(earliest, static_cast<double>(size) / settings().link);
}

std::byte* place_in(const ggml_tensor* tensor, std::size_t offset) {
  return static_cast<std::byte*>(tensor->data) + offset;
}

/// Each token draws distinct experts, by their popularity.
void route_at_random(const ggml_tensor& order, std::mt19937& random) {
  constexpr int64_t kMostSlots = 16;
  std::vector<double> popularity(order.ne[0]);
  for (double& each : popularity) each = std::exp(settings().skew * std::normal_distribution()(random));
  std::discrete_distribution<std::int32_t> draw(popularity.begin(), popularity.end());
  for (int64_t token = 0; token < ggml_nrows(&order); ++token) {
    auto* const ids = reinterpret_cast<std::int32_t*>(place_in(&order, token * order.nb[1]));
    for (int64_t slot = 0; slot < std::min(kMostSlots, order.ne[0]);) {
      ids[slot] = draw(random);
      if (std::count(ids, ids + slot, ids[slot]) == 0) ++slot;
    }
  }
}

/// CUDA fuses two products with their gate, so it may read their weights while it writes the gate's result. For the
/// copies that ggml's scheduler makes, which have a # in their names, it sees to that itself.
bool overwrites_own_weights(std::span<ggml_tensor* const> nodes) {
  return std::ranges::any_of(nodes, [&](const ggml_tensor* product) {
    const ggml_tensor* const weights = product->src[0];
    if (product->op != GGML_OP_MUL_MAT_ID || std::strchr(weights->name, '#') != nullptr) return false;
    return std::ranges::any_of(nodes, [&](const ggml_tensor* node) {
      return node->op != GGML_OP_VIEW && node->buffer == weights->buffer &&
             place_in(node, 0) < place_in(weights, ggml_nbytes(weights)) &&
             place_in(weights, 0) < place_in(node, ggml_nbytes(node));
    });
  });
}

class Stream {
 public:
  explicit Stream(Gpu& gpu) : gpu_(gpu), cpu_(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)) {
    ggml_backend_reg* const entry = ggml_backend_dev_backend_reg(cpu_->device);
    reinterpret_cast<ggml_backend_set_n_threads_t>(
        ggml_backend_reg_get_proc_address(entry, "ggml_backend_set_n_threads"))(cpu_.get(), 1);
  }

  static Stream& of(ggml_backend_t backend) { return *static_cast<Stream*>(backend->context); }

  void upload(ggml_tensor* tensor, const void* data, std::size_t offset, std::size_t size) {
    delayed_.emplace_back([=, this, copy = *tensor] {
      idle_at_ = transfer(gpu_.up, idle_at_, copy, place_in(&copy, offset), data, size);
    });
    if (!computes()) catch_up();
  }

  void download(const ggml_tensor* tensor, void* data, std::size_t offset, std::size_t size) {
    delayed_.emplace_back([=, this, copy = *tensor] {
      idle_at_ = transfer(gpu_.down, idle_at_, copy, data, place_in(&copy, offset), size);
    });
    if (!computes()) catch_up();
  }

  ggml_status compute(ggml_cgraph* graph) {
    const std::span nodes(graph->nodes, graph->n_nodes);
    if (fails("compute") && std::ranges::count(nodes, GGML_OP_MUL_MAT_ID, &ggml_tensor::op) > 0)
      return GGML_STATUS_FAILED;
    if (overwrites_own_weights(nodes)) return GGML_STATUS_FAILED;
    gpu_.has_worked = true;
    catch_up();
    for (const ggml_tensor* const node : nodes) pace(*node);
    return computes() ? ggml_backend_graph_compute(cpu_.get(), graph) : GGML_STATUS_SUCCESS;
  }

  /// Returns when all that is on the stream will have ended.
  double catch_up() {
    for (const std::function<void()>& step : std::exchange(delayed_, {})) step();
    return idle_at_;
  }

  void wait_for(double time) { idle_at_ = std::max(idle_at_, time); }

 private:
  /// A MoE block is all that happens from the choice of experts to the next norm.
  void pace(const ggml_tensor& node) {
    const bool is_product = node.op == GGML_OP_MUL_MAT || node.op == GGML_OP_MUL_MAT_ID;
    if (is_product) {
      std::fprintf(settings().log, "{\"device\": \"%s\", \"product\": \"%s\", \"rows\": %ld}\n", gpu_.name.c_str(),
                   node.src[0]->name, ggml_nrows(&node));
    }
    if (computes()) return;
    if (is_product) {
      const double operations = 2 * static_cast<double>(node.src[0]->ne[0] * ggml_nelements(&node));
      idle_at_ = gpu_.cores.book(idle_at_, operations / settings().speed);
    } else if (node.op == GGML_OP_ARGSORT) {
      route_at_random(node, random_);
      block_start_ = std::max(idle_at_, now());
      block_tokens_ = ggml_nrows(&node);
    } else if (node.op == GGML_OP_RMS_NORM && block_tokens_ > 0) {
      std::fprintf(settings().log, "{\"tokens\": %ld, \"seconds\": %g}\n", std::exchange(block_tokens_, 0),
                   std::max(idle_at_, now()) - block_start_);
    }
  }

  Gpu& gpu_;
  ggml_backend_ptr cpu_;
  std::vector<std::function<void()>> delayed_;
  double idle_at_ = 0;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): all sides are to get the same routes.
  double block_start_ = 0;
  int64_t block_tokens_ = 0;
};

double& time_of(ggml_backend_event_t event) { return *static_cast<double*>(event->context); }

ggml_backend_t make_stream(ggml_backend_dev_t device, const char* /*options*/) {
  ggml_backend_i calls{};
  calls.get_name = [](ggml_backend_t backend) { return Gpu::of(backend->device).name.c_str(); };
  calls.free = [](ggml_backend_t backend) {
    delete &Stream::of(backend);
    delete backend;
  };
  calls.set_tensor_async = [](ggml_backend_t backend, auto... rest) { Stream::of(backend).upload(rest...); };
  calls.get_tensor_async = [](ggml_backend_t backend, auto... rest) { Stream::of(backend).download(rest...); };
  calls.graph_compute = [](ggml_backend_t backend, ggml_cgraph* graph) { return Stream::of(backend).compute(graph); };
  calls.synchronize = [](ggml_backend_t backend) { wait_until(Stream::of(backend).catch_up()); };
  calls.event_record = [](ggml_backend_t backend, ggml_backend_event_t event) {
    time_of(event) = Stream::of(backend).catch_up();
  };
  calls.event_wait = [](ggml_backend_t backend, ggml_backend_event_t event) {
    Stream::of(backend).wait_for(time_of(event));
  };
  static ggml_guid guid = {'p', 'a', 'c', 'e', 'd'};
  return new ggml_backend{&guid, calls, device, new Stream(Gpu::of(device))};
}

void note_memory(const Gpu& gpu) {
  std::fprintf(settings().log, "{\"device\": \"%s\", \"used\": %zu}\n", gpu.name.c_str(), gpu.used.load());
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, std::size_t bytes) {
  Gpu& gpu = Gpu::of(type->device);
  if ((fails("memory") && gpu.has_worked) || static_cast<double>(gpu.used + bytes) > settings().memory) return nullptr;
  ggml_backend_buffer_i calls{};
  calls.free_buffer = [](ggml_backend_buffer_t buffer) {
    Gpu::of(buffer).used -= buffer->size;
    std::free(buffer->context);
  };
  calls.get_base = [](ggml_backend_buffer_t buffer) { return buffer->context; };
  calls.init_tensor = [](ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
    if (buffer->usage != GGML_BACKEND_BUFFER_USAGE_COMPUTE && std::string_view(tensor->name).ends_with(".weight")) {
      std::fprintf(settings().log, "{\"device\": \"%s\", \"holds\": \"%s\"}\n", Gpu::of(buffer).name.c_str(),
                   tensor->name);
    }
    return GGML_STATUS_SUCCESS;
  };
  calls.set_tensor = [](ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* data, std::size_t offset,
                        std::size_t size) {
    wait_until(transfer(Gpu::of(buffer).up, 0, *tensor, place_in(tensor, offset), data, size));
  };
  calls.get_tensor = [](ggml_backend_buffer_t buffer, const ggml_tensor* tensor, void* data, std::size_t offset,
                        std::size_t size) {
    wait_until(transfer(Gpu::of(buffer).down, 0, *tensor, data, place_in(tensor, offset), size));
  };
  calls.clear = [](ggml_backend_buffer_t buffer, std::uint8_t value) {
    if (computes()) std::memset(buffer->context, value, buffer->size);
  };
  gpu.used += bytes;
  note_memory(gpu);
  return ggml_backend_buffer_init(type, calls, std::aligned_alloc(64, GGML_PAD(bytes, 64)), bytes);
}

/// Pinning takes all its pages at once.
ggml_backend_buffer_t allocate_pinned(ggml_backend_buffer_type_t type, std::size_t bytes) {
  ggml_backend_buffer* const buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), bytes);
  if (buffer == nullptr) return nullptr;
  ggml_backend_buffer_clear(buffer, 0);
  buffer->buft = type;
  return buffer;
}

ggml_backend_device_i device_calls() {
  ggml_backend_device_i calls{};
  calls.get_name = calls.get_description = [](ggml_backend_dev_t device) { return Gpu::of(device).name.c_str(); };
  calls.get_memory = [](ggml_backend_dev_t device, std::size_t* free, std::size_t* total) {
    *total = static_cast<std::size_t>(settings().memory);
    *free = *total - Gpu::of(device).used;
  };
  calls.get_type = [](ggml_backend_dev_t /*device*/) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
  calls.get_props = [](ggml_backend_dev_t device, ggml_backend_dev_props* properties) {
    *properties = {};
    properties->name = properties->description = ggml_backend_dev_name(device);
    properties->type = GGML_BACKEND_DEVICE_TYPE_GPU;
    ggml_backend_dev_memory(device, &properties->memory_free, &properties->memory_total);
    properties->caps.async = properties->caps.host_buffer = properties->caps.events = true;
    properties->caps.mmap_support = true;
  };
  calls.init_backend = make_stream;
  calls.get_buffer_type = [](ggml_backend_dev_t device) { return &Gpu::of(device).memory; };
  calls.get_host_buffer_type = [](ggml_backend_dev_t device) { return &Gpu::of(device).pinned; };
  calls.supports_op = [](ggml_backend_dev_t /*device*/, const ggml_tensor* node) {
    return ggml_backend_dev_supports_op(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), node);
  };
  calls.supports_buft = [](ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    return type == &Gpu::of(device).memory;
  };
  calls.offload_op = [](ggml_backend_dev_t /*device*/, const ggml_tensor* node) {
    if (node->op == GGML_OP_GET_ROWS) return false;
    return (node->op == GGML_OP_MUL_MAT_ID ? node->ne[2] : node->ne[1]) >= 32;
  };
  calls.event_new = [](ggml_backend_dev_t device) { return new ggml_backend_event{device, new double{}}; };
  calls.event_free = [](ggml_backend_dev_t /*device*/, ggml_backend_event_t event) {
    delete &time_of(event);
    delete event;
  };
  calls.event_synchronize = [](ggml_backend_dev_t /*device*/, ggml_backend_event_t event) {
    wait_until(time_of(event));
  };
  return calls;
}

struct Registry {
  Registry() : gpus(static_cast<std::size_t>(number_of("PACED_GPU_COUNT", 1))) {
    std::setvbuf(settings().log, nullptr, _IOLBF, 0);
    entry.api_version = GGML_BACKEND_API_VERSION;
    entry.context = this;
    entry.iface.get_name = [](ggml_backend_reg_t /*self*/) { return "PACED"; };
    entry.iface.get_device_count = [](ggml_backend_reg_t self) { return of(self).gpus.size(); };
    entry.iface.get_device = [](ggml_backend_reg_t self, std::size_t index) { return &of(self).gpus[index].device; };
    for (int index = 0; Gpu & gpu : gpus) {
      gpu.name = "PACED" + std::to_string(index++);
      gpu.device = {device_calls(), &entry, &gpu};
      gpu.memory.device = gpu.pinned.device = &gpu.device;
      gpu.memory.iface.get_name = [](ggml_backend_buffer_type_t type) { return Gpu::of(type->device).name.c_str(); };
      gpu.memory.iface.alloc_buffer = allocate;
      gpu.memory.iface.get_alignment = [](ggml_backend_buffer_type_t /*type*/) { return std::size_t{64}; };
      gpu.pinned.iface = ggml_backend_cpu_buffer_type()->iface;
      gpu.pinned.iface.get_name = [](ggml_backend_buffer_type_t /*type*/) { return "PACED_Host"; };
      gpu.pinned.iface.alloc_buffer = allocate_pinned;
    }
  }

  static Registry& of(ggml_backend_reg_t entry) { return *static_cast<Registry*>(entry->context); }

  ggml_backend_reg entry{};
  std::deque<Gpu> gpus;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  static auto* const only = new Registry;
  return &only->entry;
}
