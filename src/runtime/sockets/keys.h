#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

namespace symfuse::detail {

using Key = std::array<unsigned char, 32>;

Key random_key();

/// A key for one purpose, which says nothing about `key` or about those for other purposes.
Key derive_key(const Key& key, std::span<const std::byte> purpose);

/// It takes a tenth of a second and 32 MiB, and so does each guess of the token. One of 32 or more hexadecimal digits
/// cannot be guessed anyway, and takes no time.
Key key_of_token(std::string_view token);

/// Comes before any other call of OpenSSL.
void start_openssl();

/// Throws OpenSSL's last error, unless `has_succeeded`.
void check_openssl(bool has_succeeded, std::string_view action);

}  // namespace symfuse::detail
