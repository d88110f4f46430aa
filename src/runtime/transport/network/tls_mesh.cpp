#include "runtime/transport/network/tls_mesh.h"

#include <system_error>
#include <thread>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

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

void TlsMesh::connect(int pe, const Endpoint& endpoint, const Deadline& deadline) {
  for (int lane = 0; lane < options_.lanes; ++lane) {
    if (pe > options_.pe) {
      expected_.emplace(identity(pe, options_.pe, lane), Connection{pe, lane, {}});
    } else {
      dial(calls_.emplace_back(Call{{pe, lane, {}}, endpoint}), deadline);
    }
  }
}

/// The callee's kernel takes the connection, so this does not wait for that PE.
void TlsMesh::dial(Call& call, const Deadline& deadline) const {
  if (call.endpoint.address.scope != 0) call.endpoint.address.scope = options_.address.scope;
  auto [socket, error] = connect_to(call.endpoint, deadline, options_.address);
  if (!socket) {
    fail(error == ETIMEDOUT ? ErrorCode::kTimeout : ErrorCode::kPeerLost,
         "cannot reach PE {} at {} from {}: {}; SYMFUSE_INTERFACE names the network, and SYMFUSE_PORTS the ports",
         call.pe, call.endpoint.text(), options_.address.text(), std::generic_category().message(error));
  }
  call.stream = tls_.call(std::move(socket), identity(options_.pe, call.pe, call.lane));
  call.stream.shake_hands();
}

void TlsMesh::go_on(Call& call) {
  using enum TlsStream::Status;
  const TlsStream::Status status = call.stream.shake_hands();
  require(status != kInvalid && status != kOtherUser,
          "PE {} at {} has another key; set the same SYMFUSE_TOKEN on all PEs", call.pe, call.endpoint.text());
  if (status != kHungUp) return;
  std::this_thread::sleep_for(
      std::chrono::milliseconds(10));  // A door at which many strangers wait drops some callers.
  dial(call, Deadline(Seconds(5)));
}

std::optional<int> TlsMesh::finish(const Deadline& deadline) {
  for (std::vector<pollfd> sockets;; sockets.clear()) {
    for (TlsStream& stream : door_.let_in()) {
      if (auto entry = expected_.extract(stream.identity()))
        ready_.push_back({entry.mapped().pe, entry.mapped().lane, std::move(stream)});
    }
    std::vector<Call> pending;
    for (Call& call : calls_) {
      go_on(call);
      call.stream.is_open() ? ready_.push_back({call.pe, call.lane, std::move(call.stream)})
                            : pending.push_back(std::move(call));
    }
    calls_ = std::move(pending);
    if (calls_.empty() && expected_.empty()) return std::nullopt;
    if (deadline.passed()) return calls_.empty() ? expected_.begin()->second.pe : calls_.front().pe;

    door_.list_sockets(sockets);
    for (const Call& call : calls_) sockets.push_back({call.stream.socket().get(), POLLIN, 0});
    ::poll(sockets.data(), sockets.size(), static_cast<int>(deadline.nap().count()));
  }
}

}  // namespace symfuse::detail
