// What ggml sees of symfuse: a registry entry with one device, and a back end for each of llama.cpp's contexts.
//
// llama.cpp takes a device's buffer type both for its weights and for the results of its nodes. Results must be
// ordinary memory, or every one would be copied to ggml's CPU back end. So there are two devices. The registered one
// answers the loader, and has the buffer type for weights. Each back end names the other as its own: that one answers
// the scheduler, and has the CPU's buffer type.

#include <algorithm>
#include <cstring>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "backend/buffer.h"
#include "backend/report.h"
#include "backend/runner.h"
#include "backend/siblings.h"
#include "job/leader.h"
#include "job/start.h"

namespace symfuse::llama {
namespace {

constexpr const char* kName = "SYMFUSE";
constexpr const char* kDescription = "symfuse's operators on CPUs";

struct Registry {
  Registry();

  ggml_backend_reg entry{};
  ggml_backend_device loading{};
  ggml_backend_device computing{};
};

Registry& registry() {
  static auto* const only = new Registry;  // ggml may use it while the process ends.
  return *only;
}

Runner& runner_of(ggml_backend_t backend) { return *static_cast<Runner*>(backend->context); }

std::string describe_job(const Leader::Turn& leader) {
  std::vector<std::string> shares;
  for (const int64_t bytes : leader->bytes_by_pe()) shares.push_back(in_mebibytes(bytes));
  if (shares.size() == 1) return fmt::format(" with {}", leader->world().isa());
  return fmt::format(" with {}, on {} PEs that hold {}", leader->world().isa(), shares.size(),
                     fmt::join(shares, " + "));
}

/// The line at start-up, once for each model.
void say_what_runs_where() {
  const std::optional<Offers::Summary> model = offers().summarize();
  if (!model || (model->taken_bytes > 0 && !take_news_of_weights())) return;
  const std::string job = model->taken_bytes > 0 ? describe_job(Leader::Turn()) : "";
  const bool is_cramped = job_plan().local_pes > 1 && 4 * model->multiplied_by_ggml > model->taken_bytes;
  fmt::print(stderr, "symfuse: {} of weights run on symfuse{}. {}.{}\n", in_mebibytes(model->taken_bytes), job,
             model->left, is_cramped ? " ggml has only PE 0's cores, so one PE on this host may be faster." : "");
}

ggml_backend_t make_backend(ggml_backend_dev_t /*device*/, const char* /*options*/) {
  ggml_backend_i calls{};
  calls.get_name = [](ggml_backend_t /*backend*/) { return kName; };
  calls.free = [](ggml_backend_t backend) {
    delete &runner_of(backend);
    delete backend;
  };
  calls.graph_compute = [](ggml_backend_t backend, ggml_cgraph* graph) {
    ggml_status status = GGML_STATUS_FAILED;
    succeeds([&] { status = runner_of(backend).run(*graph); });
    return status;
  };
  calls.graph_optimize = [](ggml_backend_t /*backend*/, ggml_cgraph* graph, auto... /*in_interface_3*/) {
    bring_siblings_together(*graph);
  };
  static ggml_guid guid = {'s', 'y', 'm', 'f', 'u', 's', 'e', 0x5d, 0xc2, 0x47, 0x9b, 0x13, 0xe8, 0x60, 0x2f, 0xa4};

  ggml_backend_t backend = nullptr;
  succeeds([&] {
    if (has_loading_failed()) return;
    say_what_runs_where();
    backend = new ggml_backend{&guid, calls, &registry().computing, new Runner};
  });
  return backend;
}

/// The loader puts a weight into an empty buffer of ours, and asks about an operation on it.
bool takes_weight(ggml_backend_dev_t /*device*/, const ggml_tensor* use) {
  const auto* const weight = std::ranges::find_if(use->src, is_in_our_buffer);
  bool takes = false;
  if (weight != std::end(use->src)) succeeds([&] { takes = offers().consider(**weight, use->op); });
  return takes;
}

/// No other back end can read our buffers. And a MoE block must arrive in one piece, as must q, k and v.
bool takes_node(ggml_backend_dev_t /*device*/, const ggml_tensor* node) {
  return is_in_our_buffer(node) || std::ranges::any_of(node->src, is_in_our_buffer) || follows_experts(*node) ||
         lies_between_siblings(*node);
}

void* find_function(ggml_backend_reg_t /*entry*/, const char* name) {
  const ggml_backend_set_n_threads_t set_threads = [](ggml_backend_t backend, int threads) {
    runner_of(backend).set_threads(threads);
  };
  return std::strcmp(name, "ggml_backend_set_n_threads") == 0 ? reinterpret_cast<void*>(set_threads) : nullptr;
}

Registry::Registry() {
  entry.api_version = GGML_BACKEND_API_VERSION;
  entry.iface.get_name = [](ggml_backend_reg_t /*entry*/) { return kName; };
  entry.iface.get_device_count = [](ggml_backend_reg_t /*entry*/) { return std::size_t{1}; };
  entry.iface.get_device = [](ggml_backend_reg_t /*entry*/, std::size_t /*index*/) { return &registry().loading; };
  entry.iface.get_proc_address = find_function;

  loading.reg = &entry;
  ggml_backend_device_i& calls = loading.iface;
  calls.get_name = [](ggml_backend_dev_t /*device*/) { return kName; };
  calls.get_description = [](ggml_backend_dev_t /*device*/) { return kDescription; };
  calls.get_memory = [](ggml_backend_dev_t /*device*/, std::size_t* free, std::size_t* total) { *free = *total = 0; };
  calls.get_type = [](ggml_backend_dev_t /*device*/) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
  calls.get_props = [](ggml_backend_dev_t /*device*/, ggml_backend_dev_props* properties) {
    *properties = {};
    properties->name = kName;
    properties->description = kDescription;
    properties->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
  };
  calls.init_backend = make_backend;
  calls.get_buffer_type = weights_buffer_type;
  calls.supports_op = takes_weight;
  calls.supports_buft = [](ggml_backend_dev_t /*device*/, ggml_backend_buffer_type_t type) {
    return type == weights_buffer_type(&registry().loading) || ggml_backend_buft_is_host(type);
  };

  computing = loading;
  computing.iface.get_buffer_type = [](ggml_backend_dev_t /*device*/) { return ggml_backend_cpu_buffer_type(); };
  computing.iface.supports_op = takes_node;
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
  static const bool fits =
      symfuse::llama::is_the_ggml_it_was_built_for() && symfuse::llama::succeeds(symfuse::llama::job_plan);
  return fits ? 1 : 0;
}

SYMFUSE_API ggml_backend_reg_t ggml_backend_init() {
  if (ggml_backend_score() == 0) return nullptr;
  symfuse::llama::prepare_to_start_jobs();
  return &symfuse::llama::registry().entry;
}
}
