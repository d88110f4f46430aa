#include "obituary.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstddef>
#include <random>

#include <fmt/core.h>

namespace symfuse::cli {

Obituary::Obituary() {
  std::random_device entropy;
  name_ = fmt::format("symfuse-{:08x}{:08x}", entropy(), entropy());
}

Obituary::~Obituary() {
  for (const int socket : sockets_) ::close(socket);
}

void Obituary::announce(int pe) {
  if (!sockets_.empty()) return;
  for (const std::string& name : {fmt::format("{}/{}", name_, pe), name_}) {
    sockaddr_un address{AF_UNIX, {}};
    const std::size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
    const int socket = sockets_.emplace_back(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    // If this fails, the PEs still have their deadline.
    if (::bind(socket, reinterpret_cast<sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + 1 + length) != 0)
      return;
  }
}

}  // namespace symfuse::cli
