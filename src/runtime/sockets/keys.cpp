#include "runtime/sockets/keys.h"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/ssl.h>

#include "base/arithmetic.h"
#include "base/errors.h"

namespace symfuse::detail {

/// OpenSSL would free its tables at exit, while a job that was never closed still has a thread in it.
void start_openssl() { check_openssl(OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr) == 1, "start"); }

void check_openssl(bool has_succeeded, std::string_view action) {
  if (has_succeeded) return;
  std::array<char, 256> reason{};
  ERR_error_string_n(ERR_peek_last_error(), reason.data(), reason.size());
  ERR_clear_error();
  fail(ErrorCode::kSystem, "OpenSSL cannot {}: {}", action, reason.data());
}

Key random_key() {
  start_openssl();
  Key key{};
  check_openssl(RAND_bytes(key.data(), sizeof key) == 1, "make a key");
  return key;
}

Key derive_key(const Key& key, std::span<const std::byte> purpose) {
  start_openssl();
  Key derived{};
  check_openssl(HMAC(EVP_sha256(), key.data(), sizeof key, reinterpret_cast<const unsigned char*>(purpose.data()),
                     purpose.size(), derived.data(), nullptr) != nullptr,
                "derive a key");
  return derived;
}

Key key_of_token(std::string_view token) {
  start_openssl();
  constexpr unsigned char kSalt[] = {'s', 'y', 'm', 'f', 'u', 's', 'e'};
  const bool is_random = token.size() >= 32 && token.find_first_not_of("0123456789abcdefABCDEF") == token.npos;
  Key key{};
  check_openssl(EVP_PBE_scrypt(token.data(), token.size(), kSalt, sizeof kSalt, /*N=*/is_random ? 2 : 1 << 15, /*r=*/8,
                               /*p=*/1, /*maxmem=*/64 * kMiB, key.data(), key.size()) == 1,
                "stretch the token");
  return key;
}

}  // namespace symfuse::detail
