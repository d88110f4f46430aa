#pragma once

// TLS 1.3 with a pre-shared key and an ephemeral key exchange, on sockets that never block. The caller names an
// *identity*, and the connection's key is derived from that. So after the handshake each side knows that the other has
// the secret, and the callee knows which identity the caller meant. Until then, only OpenSSL reads the peer's bytes.

#include <array>
#include <memory>
#include <set>
#include <span>
#include <string>

#include "base/arithmetic.h"
#include "base/file_descriptor.h"
#include "runtime/sockets/keys.h"

struct ssl_ctx_st;

namespace symfuse::detail {

struct Secret {
  Key key{};
  /// Anyone could know such a key. Then the other end must be a process of this user, on this host.
  bool is_public = true;
};

class TlsStream {
 public:
  enum class Status {
    kShakingHands,
    kOpen,
    kHungUp,
    kInvalid,  ///< One side found that the other's bytes do not verify: the keys differ, or the bytes were changed.
    kOtherUser,
  };
  enum class Flushed { kAll, kBlocked, kBroken };

  /// The most data in a record. Each record costs about as much as a kilobyte of data.
  static constexpr std::size_t kRecordBytes = 16 * kKiB;
  /// How much is worth a system call. With their tags, that many records fit two of the kernel's packets of 64 KiB,
  /// where eight would take a third for the last few bytes. Each stream has a buffer for a batch in each way.
  static constexpr std::size_t kBatchBytes = 7 * kRecordBytes;

  struct State;

  /// One that has hung up.
  TlsStream();
  explicit TlsStream(std::unique_ptr<State> state);
  TlsStream(TlsStream&& other) noexcept;
  TlsStream& operator=(TlsStream&& other) noexcept;
  ~TlsStream();

  Status status() const;
  bool is_open() const { return status() == Status::kOpen; }
  /// It stays open as long as this object, whatever the status.
  const FileDescriptor& socket() const;
  const std::string& identity() const;
  /// A callee answers only a first message that was made with the key, and each only once.
  bool has_answered() const;

  /// Goes on as far as it can. While it is still shaking hands, it waits for the socket to become readable.
  Status shake_hands();

  /// Returns 0 if nothing has arrived, or the stream is no longer open.
  std::size_t read(std::span<std::byte> room);
  /// Whether `read` may have something although the socket is not readable.
  bool has_buffered() const;

  /// Encrypts all of `data` into a buffer, which `flush` hands to the kernel.
  void write(std::span<const std::byte> data);
  std::size_t unsent() const;
  /// A broken connection stays open for reading, since the peer's last words may have arrived.
  Flushed flush();

  /// Nothing more is read or written.
  void hang_up();

 private:
  std::unique_ptr<State> state_;
};

/// Makes the streams that use one secret. They may outlive it, and one thread at a time shakes their hands.
class Tls {
 public:
  using Randoms = std::set<std::array<unsigned char, 32>>;

  explicit Tls(const Secret& secret);

  TlsStream call(FileDescriptor socket, std::string identity) const;
  TlsStream answer(FileDescriptor socket) const;

 private:
  std::unique_ptr<TlsStream::State> begin(FileDescriptor socket) const;

  Secret secret_;
  std::shared_ptr<ssl_ctx_st> context_;
  std::shared_ptr<Randoms> heard_ = std::make_shared<Randoms>();  ///< In the first messages that were answered.
};

}  // namespace symfuse::detail
