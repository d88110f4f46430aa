#include "runtime/transport/network/tls_mesh.h"

#include <system_error>

#include "base/errors.h"
#include "base/settings.h"

namespace symfuse::detail {
namespace {

/// For one attempt. The callee's kernel takes a connection at once, unless too many are waiting there.
constexpr Seconds kTimeToDial{1};

/// A door at which many strangers wait drops some callers. They call again this much later.
constexpr std::chrono::milliseconds kTimeToRedial{10};

FileDescriptor listen_in_range(const TlsOptions& options) {
  Attempt attempt;
  for (int64_t port = options.ports.first; port < options.ports.end() && !attempt.socket; ++port)
    attempt = listen_at({options.address, static_cast<std::uint32_t>(port)});
  if (attempt.socket) return std::move(attempt.socket);
  const char* const ports = options.ports.first > 0 ? " at any of SYMFUSE_PORTS" : "";
  fail_system(fmt::format("listen on {}{}", options.address.text(), ports), attempt.error);
}

}  // namespace

TlsMesh::TlsMesh(TlsOptions options)
    : options_(std::move(options)),
      tls_(options_.secret),
      door_(listen_in_range(options_), tls_, int64_t{options_.peers} * options_.lanes) {}

std::string TlsMesh::identity(int caller, int callee, int lane) const {
  return fmt::format("symfuse job {} from {} to {} lane {}", options_.job, caller, callee, lane);
}

void TlsMesh::connect(int pe, const Endpoint& endpoint) {
  for (int lane = 0; lane < options_.lanes; ++lane) {
    if (pe > options_.pe) {
      expected_.emplace(identity(pe, options_.pe, lane), Connection{pe, lane, {}});
    } else {
      calls_.push_back({{pe, lane, {}}, endpoint});
    }
  }
}

void TlsMesh::dial(Call& call) const {
  if (call.endpoint.address.scope != 0) call.endpoint.address.scope = options_.address.scope;
  auto [socket, error] = connect_to(call.endpoint, Deadline(kTimeToDial), options_.address);
  if (error == ETIMEDOUT) return;
  if (!socket) {
    fail(ErrorCode::kPeerLost, "cannot reach PE {} at {} from {}: {}; {}", call.pe, call.endpoint.text(),
         options_.address.text(), std::generic_category().message(error), kHowToChooseTheNetwork);
  }
  call.stream = tls_.call(std::move(socket), identity(options_.pe, call.pe, call.lane));
}

void TlsMesh::go_on(Call& call) const {
  using enum TlsStream::Status;
  if (call.stream.status() == kHungUp) dial(call);
  const TlsStream::Status status = call.stream.shake_hands();
  require(status != kInvalid && status != kOtherUser,
          "PE {} at {} has another key; set the same SYMFUSE_TOKEN on all PEs", call.pe, call.endpoint.text());
  if (status == kHungUp) call.stream = {};
}

std::optional<int> TlsMesh::finish(const Deadline& deadline) {
  for (std::vector<pollfd> sockets;; sockets.clear()) {
    for (TlsStream& stream : door_.let_in()) {
      if (auto entry = expected_.extract(stream.identity()))
        ready_.push_back({entry.mapped().pe, entry.mapped().lane, std::move(stream)});
    }
    std::vector<Call> pending;
    for (Call& call : calls_) {
      if (!deadline.passed()) go_on(call);
      call.stream.is_open() ? ready_.push_back({call.pe, call.lane, std::move(call.stream)})
                            : pending.push_back(std::move(call));
    }
    calls_ = std::move(pending);
    if (calls_.empty() && expected_.empty()) return std::nullopt;
    if (deadline.passed()) return calls_.empty() ? expected_.begin()->second.pe : calls_.front().pe;

    door_.list_sockets(sockets);
    for (const Call& call : calls_) sockets.push_back({call.stream.socket().get(), POLLIN, 0});
    ::poll(sockets.data(), sockets.size(), static_cast<int>(deadline.nap(kTimeToRedial).count()));
  }
}

}  // namespace symfuse::detail
