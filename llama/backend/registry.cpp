// What ggml sees of symfuse: a registry entry with two devices, and their back ends for each of llama.cpp's contexts.
//
// - The *layers'* device calls itself an integrated GPU, so llama.cpp gives it all layers unless there is a real one.
// - The *weights'* device is an accelerator, which llama.cpp offers each weight that it leaves on the CPU.
//
// llama.cpp takes a device's buffer type both for its weights and for the results of its nodes. Beside ggml's CPU back
// end, results must be ordinary memory, or every one would be copied. So each of the accelerator's back ends names a
// further device as its own, which answers the scheduler and calls itself a CPU. llama.cpp then gives it a GPU's pinned
// memory for results, and does not count it against running several GPUs as a pipeline.
//
// A device that is not wanted calls itself a CPU too. llama.cpp passes it over.

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <symfuse/info.h>

#include "backend/claims.h"
#include "backend/ggml_kernels.h"
#include "backend/gpu/devices.h"
#include "backend/model_files.h"
#include "backend/report.h"
#include "backend/runner.h"
#include "backend/siblings.h"
#include "job/start.h"

namespace symfuse::llama {
namespace {

struct Registry {
  Registry();

  ggml_backend_reg entry{};
  ggml_backend_device layers{};
  ggml_backend_device weights{};
  ggml_backend_buffer_type layers_type = make_buffer_type(Face::kLayers, &layers);
  ggml_backend_buffer_type weights_type = make_buffer_type(Face::kWeights, &weights);
};

Registry& registry() {
  static auto* const only = new Registry;  // ggml may use it while the process ends.
  return *only;
}

Face face_of(ggml_backend_dev_t device) { return device == &registry().layers ? Face::kLayers : Face::kWeights; }

bool acts_as_a_cpu(ggml_backend_dev_t device) {
  return device == &registry().layers ? !takes_layers() : device != &registry().weights || !takes_weights();
}

/// One for each of llama.cpp's contexts and each device.
struct Backend {
  explicit Backend(Face face) : runner(face) { beside_cpu.context = this; }

  /// `--fit` makes contexts for models that it does not load, and only a weight in a graph tells them from a real one.
  void say_line_if_loaded(const ggml_tensor& node) {
    const ggml_tensor* const weight = node.src[0];
    if (!line.empty() && weight != nullptr && weight->buffer != nullptr && weight->data != nullptr &&
        weight->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
      fmt::print(stderr, "{}", std::exchange(line, {}));
  }

  Runner runner;
  std::string line;  ///< That of a model of which symfuse has nothing, until it has been said.
  ggml_backend_device beside_cpu = registry().weights;
};

Runner& runner_of(ggml_backend_t backend) { return static_cast<Backend*>(backend->context)->runner; }

/// Whether a model has loaded beside a GPU, and no line has yet said what that gets.
constinit std::atomic<bool> owes_a_line_on_the_gpu = false;

std::string describe_job(Leader& leader) {
  std::vector<std::string> shares;
  for (const int64_t bytes : leader.give(Tally{})) shares.push_back(in_mebibytes(bytes));
  if (shares.size() == 1) return fmt::format(" with {}", leader.world().isa());
  return fmt::format(" with {}, on {} PEs that hold {}", leader.world().isa(), shares.size(), fmt::join(shares, " + "));
}

std::string describe_costs(const Leader& leader, const Offers::Summary& model) {
  std::string costs;
  if (!model.has_layers && !is_beside_a_gpu())
    costs += fmt::format(" No layer is offloaded to symfuse, {}.", kCostOfGgmlsAttention);
  if (const std::optional<int> pe = leader.pe_without_kernels(); pe && model.has_layers)
    costs += fmt::format(" PE {} was not given PE 0's build of ggml with --ggml, so PE 0 runs all small steps.", *pe);
  if (job_plan().local_pes > 1 && 4 * model.multiplied_by_ggml > model.taken_bytes)
    costs += " ggml has only PE 0's cores, so one PE on this host may be faster.";
  return costs;
}

/// llama.cpp tells no back end of `mlock`, but has locked the embeddings by now. It goes on if locking fails.
void lock_if_asked() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmLck:";) continue;
  if (std::size_t kibibytes = 0; status >> kibibytes && kibibytes > 0) succeeds([] { Leader::Turn()->give(Lock{}); });
}

/// Once for each model, this prints the line at start-up. It returns the line instead if a GPU leaves symfuse nothing.
std::string finish_loading() {
  const std::optional<Offers::Summary> model = offers().summarize();
  if (!model) return "";
  const bool has_job = take_news_of_weights();
  if (!has_job && (model->taken_bytes > 0 || model->has_layers)) return "";
  const std::string job = has_job ? describe_job(*Leader::Turn()) : "";
  std::string line = fmt::format("symfuse: {} of weights run on symfuse{}. {}.{}\n", in_mebibytes(model->taken_bytes),
                                 job, model->left, has_job ? describe_costs(*Leader::Turn(), *model) : "");
  if (has_job || !is_beside_a_gpu()) fmt::print(stderr, "{}", std::exchange(line, {}));
  owes_a_line_on_the_gpu = has_job && !model->has_layers && is_beside_a_gpu();
  model_files().read_the_rest();
  if (has_job) lock_if_asked();
  return line;
}

ggml_backend_t make_backend(ggml_backend_dev_t device, const char* /*options*/) {
  ggml_backend_i calls{};
  calls.get_name = [](ggml_backend_t backend) { return ggml_backend_dev_name(backend->device); };
  calls.free = [](ggml_backend_t backend) {
    delete static_cast<Backend*>(backend->context);
    delete backend;
  };
  calls.cpy_tensor_async = [](ggml_backend_t from, ggml_backend_t to, const ggml_tensor* original, ggml_tensor* copy) {
    return runner_of(to).arrivals().expect(from, *original, *copy);
  };
  calls.graph_compute = [](ggml_backend_t backend, ggml_cgraph* graph) {
    return succeeds([&] { runner_of(backend).run(*graph); }) ? GGML_STATUS_SUCCESS : GGML_STATUS_FAILED;
  };
  calls.graph_optimize = [](ggml_backend_t backend, ggml_cgraph* graph, auto... /*in_interface_3*/) {
    runner_of(backend).forget_plans();
    bring_siblings_together(*graph);
  };
  static ggml_guid guid = {'s', 'y', 'm', 'f', 'u', 's', 'e', 0x5d, 0xc2, 0x47, 0x9b, 0x13, 0xe8, 0x60, 0x2f, 0xa4};

  ggml_backend_t backend = nullptr;
  succeeds([&] {
    if (has_loading_failed()) return;
    std::string line = finish_loading();
    const Face face = face_of(device);
    auto* const own = new Backend(face);
    own->line = std::move(line);
    backend = new ggml_backend{&guid, calls, face == Face::kLayers ? device : &own->beside_cpu, own};
  });
  return backend;
}

void meet_scheduler(std::span<const ggml_backend_t> backends, bool offloads) {
  for (ggml_backend* const backend : backends) {
    if (backend->device->reg != &registry().entry || face_of(backend->device) != Face::kWeights) continue;
    const auto [gpu, sentence] = choose_partner(backends, offloads);
    if (gpu != nullptr) runner_of(backend).share_with(gpu);
    if (owes_a_line_on_the_gpu.exchange(false)) fmt::print(stderr, "symfuse: {}.\n", sentence);
  }
}

/// For `--fit`, which asks before the job has started. Slices are equal, so no host can add more than this one has.
void get_memory(ggml_backend_dev_t device, std::size_t* free, std::size_t* total) {
  *free = *total = 0;
  if (face_of(device) != Face::kLayers) return;
  succeeds([&] { *free = *total = machine_info().available_bytes / job_plan().local_pes * job_plan().pes; });
}

void get_properties(ggml_backend_dev_t device, auto* properties) {
  *properties = {};
  properties->name = ggml_backend_dev_name(device);
  properties->description = ggml_backend_dev_description(device);
  properties->type = ggml_backend_dev_type(device);
  get_memory(device, &properties->memory_free, &properties->memory_total);
  if constexpr (requires { properties->caps.mmap_support; }) properties->caps.mmap_support = true;
}

void* find_function(ggml_backend_reg_t /*entry*/, const char* name) {
  const ggml_backend_set_n_threads_t set_threads = [](ggml_backend_t backend, int threads) {
    runner_of(backend).set_threads(threads);
  };
  return std::strcmp(name, "ggml_backend_set_n_threads") == 0 ? reinterpret_cast<void*>(set_threads) : nullptr;
}

Registry::Registry() {
  entry.api_version = GGML_BACKEND_API_VERSION;
  entry.iface.get_name = [](ggml_backend_reg_t /*entry*/) { return kDeviceName; };
  entry.iface.get_device_count = [](ggml_backend_reg_t /*entry*/) { return std::size_t{2}; };
  entry.iface.get_device = [](ggml_backend_reg_t /*entry*/, std::size_t index) {
    return index == 0 ? &registry().layers : &registry().weights;
  };
  entry.iface.get_proc_address = find_function;

  layers.reg = &entry;
  ggml_backend_device_i& calls = layers.iface;
  calls.get_name = [](ggml_backend_dev_t device) {
    return face_of(device) == Face::kLayers ? kDeviceName : "SYMFUSE_WEIGHTS";
  };
  calls.get_description = [](ggml_backend_dev_t /*device*/) { return "symfuse's operators on CPUs"; };
  calls.get_memory = get_memory;
  calls.get_type = [](ggml_backend_dev_t device) {
    if (acts_as_a_cpu(device)) return GGML_BACKEND_DEVICE_TYPE_CPU;
    return face_of(device) == Face::kLayers ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_ACCEL;
  };
  calls.get_props = get_properties;
  calls.init_backend = make_backend;
  calls.get_buffer_type = [](ggml_backend_dev_t device) {
    if (acts_as_a_cpu(device)) return ggml_backend_cpu_buffer_type();
    return face_of(device) == Face::kLayers ? &registry().layers_type : &registry().weights_type;
  };
  calls.supports_op = [](ggml_backend_dev_t device, const ggml_tensor* node) {
    bool takes = false;
    succeeds([&] {
      auto* const backend = static_cast<Backend*>(device->context);
      if (backend != nullptr) backend->say_line_if_loaded(*node);
      takes = claims(face_of(device), *node, backend != nullptr ? backend->runner.sharer() : nullptr);
    });
    return takes;
  };
  calls.supports_buft = [](ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    return type == &registry().weights_type || (type == &registry().layers_type && face_of(device) == Face::kLayers) ||
           ggml_backend_buft_is_host(type);
  };

  weights = layers;
}

void read_settings() {
  if (takes_weights()) return;  // That has read them.
  fmt::print(stderr, "symfuse: with -sm tensor, llama.cpp runs without symfuse unless -dev names the GPUs.\n");
}

/// ggml's structures change without a new version of its interface, and its operations are renumbered even between
/// builds of one release.
bool is_the_ggml_it_was_built_for() {
  const bool same_release = std::strcmp(ggml_version(), SYMFUSE_GGML_VERSION) == 0;
  if (same_release && std::strcmp(ggml_op_name(GGML_OP_MUL_MAT_ID), "MUL_MAT_ID") == 0 &&
      std::strcmp(ggml_op_name(GGML_OP_GLU), "GLU") == 0)
    return true;
  std::fprintf(stderr,
               "symfuse: this back end was built for %sggml %s and the program has ggml %s, so build it again with "
               "SYMFUSE_LLAMA_SOURCE set to the program's sources.\n",
               same_release ? "another commit of " : "", SYMFUSE_GGML_VERSION, ggml_version());
  return false;
}

}  // namespace
}  // namespace symfuse::llama

extern "C" {

/// ggml asks this first, and leaves a back end alone that answers 0. It is the last chance to read the job's plan.
SYMFUSE_API int ggml_backend_score() {
  using namespace symfuse::llama;
  static const bool fits = is_the_ggml_it_was_built_for() && succeeds(read_settings);
  return fits ? 1 : 0;
}

SYMFUSE_API ggml_backend_reg_t ggml_backend_init() {
  if (ggml_backend_score() == 0) return nullptr;
  symfuse::llama::prepare_to_start_jobs();
  return &symfuse::llama::registry().entry;
}

/// The preloaded library calls this for a file that it has kept llama.cpp from reading.
SYMFUSE_API void symfuse_llama_note_unread(const void* mapping, std::size_t bytes) {
  using namespace symfuse::llama;
  succeeds([&] { model_files().note_unread({reinterpret_cast<Address>(mapping), static_cast<int64_t>(bytes)}); });
}

/// And this as llama.cpp makes a scheduler. ggml tells a back end nothing of the others that it works with.
SYMFUSE_API void symfuse_llama_meet_scheduler(const ggml_backend_t* backends, int count, bool offloads) {
  using namespace symfuse::llama;
  succeeds([&] { meet_scheduler({backends, static_cast<std::size_t>(count)}, offloads); });
}

/// A `MakeKernels`. In a worker, nothing else of the back end runs.
SYMFUSE_API symfuse::llama::NodeKernels* symfuse_llama_kernels(void* ggml_library, const char* its_path) {
  return symfuse::llama::is_the_ggml_it_was_built_for() ? symfuse::llama::make_ggml_kernels(ggml_library, its_path)
                                                        : nullptr;
}
}
