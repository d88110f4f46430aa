// The module libsymfuse-ucx: a `Wire` on UCX's active messages.

#include "runtime/transport/network/ucx_wire.h"

#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <string>
#include <utility>

#include "base/blocked_signals.h"
#include "base/deadline.h"
#include "base/errors.h"
#include "base/module.h"

namespace symfuse::detail {
namespace {

constexpr unsigned kMessageId = 0;

void check(ucs_status_t status, std::string_view action) {
  if (status == UCS_OK) return;
  fail(ErrorCode::kSystem, "UCX cannot {}: {} (UCX_LOG_LEVEL=info says more)", action, ucs_status_string(status));
}

template <auto kRelease>
struct Release {
  void operator()(auto* handle) const { kRelease(handle); }
};
using Config = std::unique_ptr<ucp_config_t, Release<ucp_config_release>>;
using Context = std::unique_ptr<ucp_context, Release<ucp_cleanup>>;
using Worker = std::unique_ptr<ucp_worker, Release<ucp_worker_destroy>>;

/// UCX warns of each setting that no transport has taken, if MPI has loaded it with its log on. Ours are only
/// preferences, spelled for several releases.
class WithoutSettingsWarning {
 public:
  WithoutSettingsWarning() { ucs_log_push_handler(filter); }
  WithoutSettingsWarning(const WithoutSettingsWarning&) = delete;
  WithoutSettingsWarning& operator=(const WithoutSettingsWarning&) = delete;
  ~WithoutSettingsWarning() { ucs_log_pop_handler(); }

 private:
  static ucs_log_func_rc_t filter(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                                  ucs_log_level_t /*level*/, const ucs_log_component_config_t* /*component*/,
                                  const char* format, va_list /*arguments*/) {
    return std::string_view(format).starts_with("invalid configuration") ? UCS_LOG_FUNC_RC_STOP
                                                                         : UCS_LOG_FUNC_RC_CONTINUE;
  }

  static inline std::mutex handlers;
  const std::lock_guard<std::mutex> lock_{handlers};
};

Config configure(const UcxOptions& options) {
  ucp_config_t* read = nullptr;
  check(ucp_config_read(nullptr, nullptr, &read), "read its settings");
  Config config(read);
  const auto prefer = [&](const std::string& name, const char* value) {
    if (std::getenv(fmt::format("UCX_{}", name).c_str()) != nullptr) return;
    ucp_config_modify(config.get(), name.c_str(), value);
    // Some releases know a transport's setting with its prefix, and others without.
    if (name.starts_with("TCP_")) ucp_config_modify(config.get(), &name[4], value);
  };
  prefer("WARN_INVALID_CONFIG", "n");
  prefer("TLS", "^sm,self");  // Whoever can share memory does so without UCX.
  prefer("NET_DEVICES", options.devices.c_str());
  prefer("RCACHE_ENABLE", "n");  // It would need UCX to patch mmap.
  prefer("KEEPALIVE_INTERVAL", "1s");
  prefer("TCP_CONN_NB", "y");  // Or connecting to a host that drops packets would block past any deadline.
  prefer("TCP_TX_SEG_SIZE", "272K");
  prefer("TCP_RX_SEG_SIZE", "272K");
  prefer("RNDV_THRESH", "270K");
  return config;
}

class UcxWire final : public Wire {
 public:
  UcxWire(const UcxOptions& options, Listener& listener) : listener_(listener), endpoints_(options.pes) {
    const BlockedSignals blocked;  // UCX starts a thread.
    const WithoutSettingsWarning quiet;
    ucp_params_t features{};
    features.field_mask = UCP_PARAM_FIELD_FEATURES;
    features.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
    ucp_context_h context = nullptr;
    check(ucp_init(&features, configure(options).get(), &context), "start");
    context_.reset(context);

    ucp_worker_params_t threading{};
    threading.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    threading.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h worker = nullptr;
    check(ucp_worker_create(context, &threading, &worker), "open the network devices");
    worker_.reset(worker);
    check(ucp_worker_get_efd(worker, &events_), "wait for events");

    ucp_am_handler_param_t handler{};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
    handler.id = kMessageId;
    handler.cb = on_message;
    handler.arg = this;
    check(ucp_worker_set_am_recv_handler(worker, &handler), "receive messages");
  }

  ~UcxWire() override {
    closing_ = true;
    ucp_request_param_t force{};
    force.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    force.flags = UCP_EP_CLOSE_FLAG_FORCE;
    const Deadline deadline(Seconds(1));
    for (ucp_ep_h endpoint : endpoints_) {
      void* const request = endpoint != nullptr ? ucp_ep_close_nbx(endpoint, &force) : nullptr;
      if (!UCS_PTR_IS_PTR(request)) continue;
      while (ucp_request_check_status(request) == UCS_INPROGRESS && !deadline.passed()) progress();
      ucp_request_free(request);
    }
  }

  std::vector<std::byte> address() const override {
    ucp_address_t* packed = nullptr;
    std::size_t length = 0;
    check(ucp_worker_get_address(worker_.get(), &packed, &length), "tell its address");
    const auto* const first = reinterpret_cast<const std::byte*>(packed);
    std::vector<std::byte> copy(first, first + length);
    ucp_worker_release_address(worker_.get(), packed);
    return copy;
  }

  void connect(int pe, Bytes address) override {
    ucp_ep_params_t params{};
    params.field_mask =
        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(address.data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;  // Or operations on a dead peer would never end.
    params.err_handler = {on_broken, this};
    check(ucp_ep_create(worker_.get(), &params, &endpoints_[pe]), fmt::format("reach PE {}", pe));
  }

  Outcome send(int pe, Bytes header, Bytes data, Watch& watch) noexcept override {
    ucp_request_param_t params = reporting_to(watch);
    params.cb.send = on_ended;
    return outcome(
        ucp_am_send_nbx(endpoints_[pe], kMessageId, header.data(), header.size(), data.data(), data.size(), &params));
  }

  Outcome fetch(void* claim, std::span<std::byte> dest, Watch& watch) noexcept override {
    ucp_request_param_t params = reporting_to(watch);
    params.cb.recv_am = [](void* request, ucs_status_t status, std::size_t /*length*/, void* told) {
      on_ended(request, status, told);
    };
    return outcome(ucp_am_recv_data_nbx(worker_.get(), claim, dest.data(), dest.size(), &params));
  }

  void discard(void* claim) noexcept override {
    if (claim != arriving_) return ucp_am_data_release(worker_.get(), claim);
    arriving_ = nullptr;  // Within the handler, its status says so.
  }

  bool progress() noexcept override { return ucp_worker_progress(worker_.get()) != 0; }

  int arm() noexcept override { return ucp_worker_arm(worker_.get()) == UCS_ERR_BUSY ? -1 : events_; }

 private:
  static ucp_request_param_t reporting_to(Watch& watch) {
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    params.user_data = &watch;
    params.memory_type = UCS_MEMORY_TYPE_HOST;
    return params;
  }

  static Outcome outcome(ucs_status_ptr_t request) {
    if (request == nullptr) return Outcome::kDone;
    return UCS_PTR_IS_ERR(request) ? Outcome::kFailed : Outcome::kUnderWay;
  }

  static void on_ended(void* request, ucs_status_t status, void* watch) {
    ucp_request_free(request);
    static_cast<Watch*>(watch)->on_ended(status == UCS_OK);
  }

  static ucs_status_t on_message(void* self, const void* header, std::size_t header_bytes, void* data,
                                 std::size_t bytes, const ucp_am_recv_param_t* params) {
    auto& wire = *static_cast<UcxWire*>(self);
    if (wire.closing_) return UCS_OK;
    const bool waits = (params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;
    wire.arriving_ = waits ? data : nullptr;
    wire.listener_.on_message({static_cast<const std::byte*>(header), header_bytes},
                              waits ? Payload{nullptr, bytes, data} : Payload{static_cast<std::byte*>(data), bytes});
    return std::exchange(wire.arriving_, nullptr) != nullptr ? UCS_INPROGRESS : UCS_OK;
  }

  static void on_broken(void* self, ucp_ep_h endpoint, ucs_status_t /*status*/) {
    const auto& wire = *static_cast<UcxWire*>(self);
    const auto found = std::find(wire.endpoints_.begin(), wire.endpoints_.end(), endpoint);
    if (wire.closing_ || found == wire.endpoints_.end()) return;
    wire.listener_.on_broken(static_cast<int>(found - wire.endpoints_.begin()));
  }

  Listener& listener_;
  Context context_;
  Worker worker_;
  std::vector<ucp_ep_h> endpoints_;  ///< By PE.
  void* arriving_ = nullptr;         ///< The claim that the listener is being shown.
  int events_ = -1;
  bool closing_ = false;
};

}  // namespace

SYMFUSE_MODULE_ENTRY Wire* symfuse_open_wire(const UcxOptions& options, Wire::Listener& listener) {
  return new UcxWire(options, listener);
}

}  // namespace symfuse::detail
