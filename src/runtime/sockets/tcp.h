#pragma once

// Addresses and TCP sockets. Every socket is non-blocking, and is closed by `exec`.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "base/file_descriptor.h"

namespace symfuse::detail {

/// Plain bytes, so that PEs can exchange it. Any value is valid. An IPv4 address is mapped into IPv6.
struct IpAddress {
  static std::optional<IpAddress> parse(const std::string& text);
  static IpAddress loopback();

  bool is_v4() const;
  bool is_loopback() const;
  /// Whether it could name a host to another: it is neither loopback nor all zeros.
  bool is_external() const;
  /// `bits` count within the address's own family.
  bool is_in(const IpAddress& network, int bits) const;
  std::string text() const;
  bool operator==(const IpAddress&) const = default;

  std::array<unsigned char, 16> bytes{};
  std::uint32_t scope = 0;  ///< The interface of a link-local IPv6 address, on the host that uses it.
};

struct Endpoint {
  std::string text() const;

  IpAddress address;
  std::uint32_t port = 0;
};

/// The addresses of a host's name, or why it has none.
struct Resolved {
  explicit Resolved(const std::string& host);

  std::vector<IpAddress> addresses;
  std::string failure;
};

/// The address from which this host's routes reach `target`, or all zeros. It sends nothing.
IpAddress source_towards(const IpAddress& target);

/// A socket, or the `errno` in its place. A lack of file descriptors is thrown instead.
struct Attempt {
  FileDescriptor socket;
  int error = 0;
};

/// With port 0, the system picks one.
Attempt listen_at(const Endpoint& endpoint);
Attempt connect_to(const Endpoint& endpoint, const Deadline& deadline, const std::optional<IpAddress>& from = {});
/// The next waiting connection. It throws nothing.
Attempt accept_from(const FileDescriptor& listener);

Endpoint local_end(const FileDescriptor& socket);
Endpoint remote_end(const FileDescriptor& socket);

/// Waits until `socket` has one of the poll `events`. Returns false at the deadline.
bool await(const FileDescriptor& socket, short events, const Deadline& deadline);

/// These return false if the connection breaks or the deadline passes first.
bool send_all(const FileDescriptor& socket, std::span<const std::byte> data, const Deadline& deadline);
bool receive_all(const FileDescriptor& socket, std::span<std::byte> data, const Deadline& deadline);

}  // namespace symfuse::detail
