#pragma once

#include <sys/socket.h>

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "base/file_descriptor.h"

namespace symfuse::detail {

/// A resolved `tcp://host:port`. The host is a name, an IPv4 address, or an IPv6 address in brackets.
class Endpoint {
 public:
  explicit Endpoint(const std::string& url);

  bool is_loopback() const;

  /// A non-blocking socket that listens here.
  FileDescriptor listen() const;

  /// Tries each address once. Returns no socket if nobody listens.
  FileDescriptor connect(const Deadline& deadline) const;

 private:
  struct Address {
    sockaddr_storage storage;
    socklen_t length;
  };

  std::string url_;
  std::vector<Address> addresses_;
};

/// The next waiting connection, non-blocking, or no socket.
FileDescriptor accept_from(const FileDescriptor& listener);

/// Waits until `socket` has one of the poll `events`. Returns false at the deadline.
bool await(const FileDescriptor& socket, short events, const Deadline& deadline);

/// Returns false if the connection breaks or the deadline passes first.
bool send_all(const FileDescriptor& socket, std::span<const std::byte> data, const Deadline& deadline);

}  // namespace symfuse::detail
