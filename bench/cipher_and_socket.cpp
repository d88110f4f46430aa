#include "cipher_and_socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <stdexcept>
#include <utility>

namespace bench {
namespace {

constexpr std::array<unsigned char, 16> kKeyAndNonce{};

void check(bool has_succeeded) {
  if (!has_succeeded) throw std::runtime_error("the plain socket or the cipher has failed");
}

std::size_t bytes_moved(ssize_t result) {
  check(result > 0 || (result < 0 && errno == EAGAIN));
  return std::max<ssize_t>(result, 0);
}

}  // namespace

CipherAndSocket::CipherAndSocket(const symfuse::Team& world) : socket_(::socket(AF_INET, SOCK_STREAM, 0)) {
  if (socket_ < 0) throw std::runtime_error("cannot open a socket");
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  if (world.pe() == 0)
    check(::bind(socket_, generic, length) == 0 && ::listen(socket_, 1) == 0 &&
          ::getsockname(socket_, generic, &length) == 0);
  world.broadcast({&address, symfuse::DType::kUInt8, {sizeof address}}, 0);
  if (world.pe() == 0) {
    ::close(std::exchange(socket_, ::accept(socket_, nullptr, nullptr)));
  } else {
    check(::connect(socket_, generic, length) == 0);
  }
  const int on = 1;
  check(socket_ >= 0 && ::setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
  check(EVP_EncryptInit_ex(cipher_.get(), EVP_aes_128_gcm(), nullptr, kKeyAndNonce.data(), nullptr) == 1);
}

CipherAndSocket::~CipherAndSocket() { ::close(socket_); }

void CipherAndSocket::exchange(std::span<const std::byte> out, std::span<std::byte> in) {
  const std::size_t bytes = out.size() + in.size();
  while (!out.empty() || !in.empty()) {
    if (!out.empty()) out = out.subspan(bytes_moved(::send(socket_, out.data(), out.size(), MSG_DONTWAIT)));
    if (!in.empty()) in = in.subspan(bytes_moved(::recv(socket_, in.data(), in.size(), MSG_DONTWAIT)));
  }
  run_cipher(bytes);
}

void CipherAndSocket::run_cipher(std::size_t bytes) {
  for (std::size_t done = 0; done < bytes; done += record_.size()) {
    int written = 0;
    check(EVP_EncryptInit_ex(cipher_.get(), nullptr, nullptr, nullptr, kKeyAndNonce.data()) == 1 &&
          EVP_EncryptUpdate(cipher_.get(), record_.data(), &written, record_.data(),
                            static_cast<int>(record_.size())) == 1 &&
          EVP_EncryptFinal_ex(cipher_.get(), record_.data(), &written) == 1);
  }
}

}  // namespace bench
