#include "runtime/bootstrap/tcp.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <memory>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

using namespace std::chrono_literals;

void enable(const FileDescriptor& socket, int level, int option) {
  const int on = 1;
  ::setsockopt(socket.get(), level, option, &on, sizeof on);
}

/// None for a family that this host lacks.
FileDescriptor open_socket(int family) {
  FileDescriptor socket(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket && errno == EAFNOSUPPORT) return socket;
  if (!socket) fail_system("open a socket");
  enable(socket, SOL_SOCKET, SO_REUSEADDR);  // So that the same command can run again at once.
  enable(socket, IPPROTO_TCP, TCP_NODELAY);
  return socket;
}

/// Whether `socket` has a peer other than itself. Retrying a port in the ephemeral range can connect a socket to
/// itself.
bool has_peer(const FileDescriptor& socket) {
  sockaddr_storage mine{};
  sockaddr_storage theirs{};
  socklen_t length = sizeof mine;
  return ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&mine), &length) == 0 &&
         ::getpeername(socket.get(), reinterpret_cast<sockaddr*>(&theirs), &length) == 0 &&
         std::memcmp(&mine, &theirs, length) != 0;
}

}  // namespace

Url::Url(const std::string& text) {
  constexpr std::string_view kScheme = "tcp://";
  const std::size_t colon = text.rfind(':');
  require(text.starts_with(kScheme) && colon > kScheme.size(), "the rendezvous is \"{}\", expected tcp://host:port",
          text);
  host = text.substr(kScheme.size(), colon - kScheme.size());
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const char* const end = text.data() + text.size();
  require(std::from_chars(text.data() + colon + 1, end, port).ptr == end && port >= 1 && port <= 65535,
          "the rendezvous is \"{}\", expected a port from 1 to 65535", text);
}

Endpoint::Endpoint(const std::string& url) : url_(url) {
  const auto [host, port] = Url(url);
  by_name_ = host.find_first_not_of("0123456789.") != std::string::npos;
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int status = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  require(status == 0, "cannot resolve the rendezvous \"{}\": {}", url, ::gai_strerror(status));
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, ::freeaddrinfo);
  for (; found != nullptr; found = found->ai_next) {
    addresses_.push_back({{}, found->ai_addrlen});
    std::memcpy(&addresses_.back().storage, found->ai_addr, found->ai_addrlen);
  }
}

bool Endpoint::is_loopback() const {
  return std::all_of(addresses_.begin(), addresses_.end(), [](const Address& address) {
    if (address.storage.ss_family == AF_INET6) {
      return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6&>(address.storage).sin6_addr) != 0;
    }
    return ntohl(reinterpret_cast<const sockaddr_in&>(address.storage).sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
  });
}

FileDescriptor Endpoint::listen(bool for_other_hosts) const {
  int error = 0;
  for (Address address : addresses_) {
    constexpr in_addr_t kOwnName = 0x7f000101;
    in_addr_t& ipv4 = reinterpret_cast<sockaddr_in&>(address.storage).sin_addr.s_addr;
    if (for_other_hosts && by_name_ && address.storage.ss_family == AF_INET && ntohl(ipv4) == kOwnName)
      ipv4 = INADDR_ANY;
    FileDescriptor socket = open_socket(address.storage.ss_family);
    if (socket && ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address.storage), address.length) == 0 &&
        ::listen(socket.get(), SOMAXCONN) == 0) {
      return socket;
    }
    error = errno;
    if (error == EADDRINUSE) break;  // On its next address, our PEs would still reach whoever has this one.
  }
  fail_system(fmt::format("listen on {}", url_), error);
}

FileDescriptor Endpoint::connect(const Deadline& deadline) const {
  for (const Address& address : addresses_) {
    FileDescriptor socket = open_socket(address.storage.ss_family);
    if (!socket) continue;
    const int status = ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address.storage), address.length);
    if (status != 0 && errno != EINPROGRESS) continue;
    if (await(socket, POLLOUT, deadline.within(5s)) && has_peer(socket)) return socket;
  }
  return {};
}

FileDescriptor accept_from(const FileDescriptor& listener) {
  FileDescriptor socket(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket && (errno == EMFILE || errno == ENFILE)) fail_system("accept a connection");
  return socket;
}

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
