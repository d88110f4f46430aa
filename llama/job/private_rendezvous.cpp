#include "job/private_rendezvous.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <random>
#include <system_error>

#include <fmt/core.h>

namespace symfuse::llama {

PrivateRendezvous::PrivateRendezvous() : socket_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  // A bound socket that does not listen keeps the kernel from handing out its port, and SO_REUSEADDR lets PE 0 have it.
  // gVisor reads that option only in bind.
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t length = sizeof address;
  const int on = 1;
  if (socket_ < 0 || ::setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::bind(socket_, reinterpret_cast<sockaddr*>(&address), length) != 0 ||
      ::getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &length) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot find a free port on loopback");
  }
  url_ = fmt::format("tcp://127.0.0.1:{}", ntohs(address.sin_port));
  std::random_device entropy;
  token_ = fmt::format("{:08x}{:08x}{:08x}{:08x}", entropy(), entropy(), entropy(), entropy());
}

PrivateRendezvous::~PrivateRendezvous() { ::close(socket_); }

}  // namespace symfuse::llama
