#pragma once

#include <openssl/evp.h>

#include <span>

#include "harness.h"

namespace bench {

/// The ceiling of an encrypted link between two PEs of one machine: the bytes cross a plain TCP socket, and each PE
/// then runs AES-128-GCM over as many as it has sent and received, in records that stay in its cache.
class CipherAndSocket {
 public:
  /// Collective.
  explicit CipherAndSocket(const symfuse::Team& world);
  CipherAndSocket(const CipherAndSocket&) = delete;
  CipherAndSocket& operator=(const CipherAndSocket&) = delete;
  ~CipherAndSocket();

  void exchange(std::span<const std::byte> out, std::span<std::byte> in);

 private:
  void run_cipher(std::size_t bytes);

  int socket_ = -1;
  std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> cipher_{EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free};
  std::vector<unsigned char> record_ = std::vector<unsigned char>(16 << 10);
};

}  // namespace bench
