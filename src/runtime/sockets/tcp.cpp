#include "runtime/sockets/tcp.h"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/ip/udp.hpp>
#include <system_error>

#include <climits>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

using asio::ip::tcp;

asio::ip::address to_asio(const IpAddress& address) {
  const asio::ip::address_v6 wide(address.bytes, address.scope);
  if (wide.is_v4_mapped()) return make_address_v4(asio::ip::v4_mapped, wide);
  return wide;
}

tcp::endpoint to_asio(const Endpoint& endpoint) {
  return {to_asio(endpoint.address), static_cast<std::uint16_t>(endpoint.port)};
}

IpAddress from_asio(const asio::ip::address& address) {
  const asio::ip::address_v6 wide =
      address.is_v4() ? make_address_v6(asio::ip::v4_mapped, address.to_v4()) : address.to_v6();
  return {wide.to_bytes(), static_cast<std::uint32_t>(wide.scope_id())};
}

template <class Ask>
Endpoint end_of(const FileDescriptor& socket, Ask ask) {
  tcp::endpoint end;
  auto length = static_cast<socklen_t>(end.capacity());
  ask(socket.get(), end.data(), &length);
  return {from_asio(end.address()), end.port()};
}

/// A listener's connections inherit these options.
void open(auto& socket, const tcp::endpoint& endpoint) {
  socket.open(endpoint.protocol());
  ::fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
  socket.non_blocking(true);
  socket.set_option(tcp::socket::reuse_address(true));  // So that the same command can run again at once.
  socket.set_option(tcp::no_delay(true));
  socket.set_option(tcp::socket::keep_alive(true));  // An idle connection to a silent host breaks after 30 s.
  for (const auto& [option, value] : {std::pair{TCP_KEEPIDLE, 10}, {TCP_KEEPINTVL, 2}, {TCP_KEEPCNT, 10}})
    ::setsockopt(socket.native_handle(), IPPROTO_TCP, option, &value, sizeof value);
}

/// `make` returns a socket's descriptor, or throws Asio's error.
template <class Make>
Attempt attempt(const Make& make) {
  try {
    asio::io_context io(1);
    return {FileDescriptor(make(io))};
  } catch (const std::system_error& failure) {
    const int error = failure.code().value();
    if (error == EMFILE || error == ENFILE) fail_system("open a socket", error);
    return {{}, error};
  }
}

}  // namespace

std::optional<IpAddress> IpAddress::parse(const std::string& text) {
  std::error_code error;
  const asio::ip::address address = asio::ip::make_address(text, error);
  return error ? std::nullopt : std::optional(from_asio(address));
}

IpAddress IpAddress::loopback() { return from_asio(asio::ip::address_v4::loopback()); }
bool IpAddress::is_v4() const { return to_asio(*this).is_v4(); }
bool IpAddress::is_loopback() const { return to_asio(*this).is_loopback(); }
bool IpAddress::is_external() const { return !is_loopback() && !to_asio(*this).is_unspecified(); }
std::string IpAddress::text() const { return to_asio(*this).to_string(); }

bool IpAddress::is_in(const IpAddress& network, int bits) const {
  int left = network.is_v4() ? 96 + bits : bits;
  return is_v4() == network.is_v4() && std::ranges::equal(bytes, network.bytes, [&](unsigned one, unsigned other) {
           return (one ^ other) >> (8 - std::clamp(std::exchange(left, left - 8), 0, 8)) == 0;
         });
}

std::string Endpoint::text() const {
  return address.is_v4() ? fmt::format("{}:{}", address.text(), port) : fmt::format("[{}]:{}", address.text(), port);
}

Resolved::Resolved(const std::string& host) {
  asio::io_context io(1);
  std::error_code error;
  for (const auto& entry : tcp::resolver(io).resolve(host, "0", tcp::resolver::numeric_service, error))
    addresses.push_back(from_asio(entry.endpoint().address()));
  if (error) failure = error.message();
}

IpAddress source_towards(const IpAddress& target) {
  const Attempt probe = attempt([&](asio::io_context& io) {
    asio::ip::udp::socket socket(io);
    socket.connect({to_asio(target), 9});  // For UDP, this only looks up the route.
    return socket.release();
  });
  return probe.socket ? local_end(probe.socket).address : IpAddress{};
}

Attempt listen_at(const Endpoint& endpoint) {
  return attempt([at = to_asio(endpoint)](asio::io_context& io) {
    tcp::acceptor listener(io);
    open(listener, at);
    listener.bind(at);
    listener.listen(INT_MAX);  // The kernel has its own limit. Old headers name a far lower one.
    return listener.release();
  });
}

Attempt connect_to(const Endpoint& endpoint, const Deadline& deadline, const std::optional<IpAddress>& from) {
  return attempt([&, to = to_asio(endpoint)](asio::io_context& io) {
    std::error_code outcome = asio::error::timed_out;
    tcp::socket socket(io);
    open(socket, to);
    const int on = 1;  // Connections to different peers can then share a port.
    ::setsockopt(socket.native_handle(), IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &on, sizeof on);
    if (from) socket.bind(to_asio(Endpoint{*from}));
    socket.async_connect(to, [&](std::error_code error) { outcome = error; });
    while (io.run_for(deadline.nap()) == 0 && !deadline.passed()) continue;
    // Retrying a port in the ephemeral range can connect a socket to itself.
    if (!outcome && socket.local_endpoint() == to) outcome = asio::error::connection_refused;
    if (outcome) throw std::system_error(outcome);
    return socket.release();
  });
}

Attempt accept_from(const FileDescriptor& listener) {
  FileDescriptor socket(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  const int error = socket ? 0 : errno;
  return {std::move(socket), error};
}

Endpoint local_end(const FileDescriptor& socket) { return end_of(socket, ::getsockname); }
Endpoint remote_end(const FileDescriptor& socket) { return end_of(socket, ::getpeername); }

bool await(const FileDescriptor& socket, short events, const Deadline& deadline) {
  pollfd entry{socket.get(), events, 0};
  while (::poll(&entry, 1, static_cast<int>(deadline.nap().count())) <= 0) {
    if (deadline.passed()) return false;
  }
  return true;
}

bool send_all(const FileDescriptor& socket, std::span<const std::byte> data, const Deadline& deadline) {
  while (!data.empty()) {
    const ssize_t sent = ::send(socket.get(), data.data(), data.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      data = data.subspan(sent);
    } else if ((errno != EAGAIN && errno != EINTR) || !await(socket, POLLOUT, deadline)) {
      return false;
    }
  }
  return true;
}

bool receive_all(const FileDescriptor& socket, std::span<std::byte> data, const Deadline& deadline) {
  while (!data.empty()) {
    const ssize_t got = ::recv(socket.get(), data.data(), data.size(), 0);
    if (got > 0) {
      data = data.subspan(got);
    } else if (got == 0 || (errno != EAGAIN && errno != EINTR) || !await(socket, POLLIN, deadline)) {
      return false;
    }
  }
  return true;
}

}  // namespace symfuse::detail
