#include "runtime/sockets/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "runtime/sockets/this_host.h"

namespace symfuse::detail {

struct TlsStream::State {
  static constexpr std::size_t kIncomingBytes = kBatchBytes + kRecordBytes;

  /// After a call of OpenSSL that has not succeeded. If the socket is not the cause, the bytes are.
  void note_why_not();
  /// A caller's random number comes once. Its copies could not finish a handshake, but would crowd out those who can.
  bool answers_a_replay();

  FileDescriptor socket;
  Secret secret;
  std::string identity;
  std::unique_ptr<SSL, void (*)(SSL*)> ssl{nullptr, SSL_free};
  std::shared_ptr<Tls::Randoms> heard;  ///< For a callee, until it has answered.
  Status status = Status::kShakingHands;
  bool has_answered = false;
  bool would_block = false;
  std::unique_ptr<char[]> incoming = std::make_unique_for_overwrite<char[]>(kIncomingBytes);
  std::string_view unread;  ///< Of those.
  std::vector<char> outgoing;
  std::size_t sent = 0;  ///< Of those.
  std::size_t records_under_key = 0;
};

namespace {

using State = TlsStream::State;
using Status = TlsStream::Status;

/// AES-GCM is safe for 2^24.5 records under one key, and OpenSSL leaves it to its users to change that.
constexpr std::size_t kMostRecordsUnderAKey = 1 << 14;

int take_from_incoming(BIO* bio, char* room, int size) {
  State& state = *static_cast<State*>(BIO_get_data(bio));
  BIO_clear_retry_flags(bio);
  if (state.unread.empty()) {
    const ssize_t got = ::recv(state.socket.get(), state.incoming.get(), State::kIncomingBytes, 0);
    state.would_block = got < 0 && (errno == EAGAIN || errno == EINTR);
    if (state.would_block) BIO_set_retry_read(bio);
    if (got <= 0 && !state.would_block) state.status = Status::kHungUp;
    if (got <= 0) return static_cast<int>(got);
    state.unread = {state.incoming.get(), static_cast<std::size_t>(got)};
  }
  const std::size_t taken = state.unread.copy(room, size);
  state.unread.remove_prefix(taken);
  return static_cast<int>(taken);
}

int add_to_outgoing(BIO* bio, const char* data, int size) {
  State& state = *static_cast<State*>(BIO_get_data(bio));
  state.has_answered = true;
  state.outgoing.insert(state.outgoing.end(), data, data + size);
  return size;
}

/// OpenSSL's own socket would take a system call for each record, and raise SIGPIPE. Its reading ahead moves all
/// that is left to the front of the buffer, after each record.
const BIO_METHOD* buffered_socket() {
  static const BIO_METHOD* const method = [] {
    BIO_METHOD* const made = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "symfuse");
    check_openssl(made != nullptr, "describe a socket");
    BIO_meth_set_read(made, take_from_incoming);
    BIO_meth_set_write(made, add_to_outgoing);
    BIO_meth_set_ctrl(made, [](BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
      return command == BIO_CTRL_FLUSH ? 1L : 0L;
    });
    return made;
  }();
  return method;
}

State& state_of(SSL* ssl) { return *static_cast<State*>(SSL_get_app_data(ssl)); }

/// Returns the key's length, or 0 to end the handshake. No exception may cross OpenSSL.
unsigned give_key(const State& state, unsigned char* room) noexcept {
  try {
    return std::ranges::copy(derive_key(state.secret.key, std::as_bytes(std::span(state.identity))), room).out - room;
  } catch (const std::exception&) {
    return 0;
  }
}

unsigned key_for_caller(SSL* ssl, const char* /*hint*/, char* identity, unsigned longest_identity, unsigned char* key,
                        unsigned /*longest_key*/) {
  identity[state_of(ssl).identity.copy(identity, longest_identity - 1)] = '\0';
  return give_key(state_of(ssl), key);
}

unsigned key_for_callee(SSL* ssl, const char* identity, unsigned char* key, unsigned /*longest_key*/) {
  state_of(ssl).identity = identity;
  return give_key(state_of(ssl), key);
}

/// A peer that has gone in the meantime has only hung up.
Status status_after_handshake(const State& state) {
  if (SSL_session_reused(state.ssl.get()) != 1) return Status::kInvalid;  // The pre-shared key was not used.
  if (!state.secret.is_public) return Status::kOpen;
  const std::optional<uid_t> user = user_at_other_end(state.socket);
  if (!user) return Status::kHungUp;
  return user == ::geteuid() ? Status::kOpen : Status::kOtherUser;
}

}  // namespace

void State::note_why_not() {
  if (std::exchange(would_block, false)) return;
  if (status != Status::kHungUp) status = Status::kInvalid;
  ERR_clear_error();
}

bool State::answers_a_replay() {
  if (!heard || !has_answered || status != Status::kShakingHands) return false;
  Tls::Randoms::value_type random{};
  SSL_get_client_random(ssl.get(), random.data(), random.size());
  return !std::exchange(heard, nullptr)->insert(random).second;
}

TlsStream::TlsStream() = default;
TlsStream::TlsStream(std::unique_ptr<State> state) : state_(std::move(state)) {}
TlsStream::TlsStream(TlsStream&& other) noexcept = default;
TlsStream& TlsStream::operator=(TlsStream&& other) noexcept = default;
TlsStream::~TlsStream() = default;

Status TlsStream::status() const { return state_ ? state_->status : Status::kHungUp; }
const std::string& TlsStream::identity() const { return state_->identity; }
bool TlsStream::has_answered() const { return state_->has_answered; }
bool TlsStream::has_buffered() const {
  return is_open() && (!state_->unread.empty() || SSL_pending(state_->ssl.get()) > 0);
}
std::size_t TlsStream::unsent() const { return state_->outgoing.size() - state_->sent; }

void TlsStream::hang_up() { state_->status = Status::kHungUp; }

const FileDescriptor& TlsStream::socket() const {
  static const FileDescriptor none;
  return state_ ? state_->socket : none;
}

/// A handshake's messages are short, so a new socket takes them at once.
Status TlsStream::shake_hands() {
  if (status() != Status::kShakingHands) return status();
  if (SSL_do_handshake(state_->ssl.get()) == 1) {
    state_->status = status_after_handshake(*state_);
  } else {
    state_->note_why_not();
  }
  state_->answers_a_replay() ? hang_up() : void(flush());
  return status();
}

std::size_t TlsStream::read(std::span<std::byte> room) {
  std::size_t got = 0;
  if (!is_open() || SSL_read_ex(state_->ssl.get(), room.data(), room.size(), &got) == 1) return got;
  state_->note_why_not();
  if (status() == Status::kInvalid) flush();  // The alert, so that the sender knows too.
  return 0;
}

void TlsStream::write(std::span<const std::byte> data) {
  if (data.empty() || !is_open()) return;
  SSL* const ssl = state_->ssl.get();
  state_->records_under_key += 1 + data.size() / kRecordBytes;
  if (state_->records_under_key > kMostRecordsUnderAKey && SSL_key_update(ssl, SSL_KEY_UPDATE_NOT_REQUESTED) == 1)
    state_->records_under_key = 0;
  if (std::size_t written = 0; SSL_write_ex(ssl, data.data(), data.size(), &written) != 1) state_->note_why_not();
}

TlsStream::Flushed TlsStream::flush() {
  if (unsent() > 0) {
    const ssize_t sent = ::send(socket().get(), &state_->outgoing[state_->sent], unsent(), MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN || errno == EINTR ? Flushed::kBlocked : Flushed::kBroken;
    state_->sent += sent;
  }
  if (unsent() > 0) return Flushed::kBlocked;
  state_->outgoing.clear();
  state_->sent = 0;
  return Flushed::kAll;
}

/// The system's openssl.cnf has been applied by now, so each choice that matters is made here.
Tls::Tls(const Secret& secret) : secret_(secret) {
  start_openssl();
  SSL_CTX* const context = SSL_CTX_new(TLS_method());
  context_.reset(context, SSL_CTX_free);
  check_openssl(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                    SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) == 1 &&
                    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1,
                "offer TLS 1.3");
  SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_psk_client_callback(context, key_for_caller);
  SSL_CTX_set_psk_server_callback(context, key_for_callee);
}

std::unique_ptr<State> Tls::begin(FileDescriptor socket) const {
  auto state = std::make_unique<State>();
  state->socket = std::move(socket);
  state->secret = secret_;
  state->ssl.reset(SSL_new(context_.get()));
  BIO* const bio = state->ssl ? BIO_new(buffered_socket()) : nullptr;
  check_openssl(bio != nullptr, "begin a connection");
  BIO_set_data(bio, state.get());
  BIO_set_init(bio, 1);
  SSL_set_bio(state->ssl.get(), bio, bio);
  SSL_set_app_data(state->ssl.get(), state.get());
  return state;
}

TlsStream Tls::call(FileDescriptor socket, std::string identity) const {
  std::unique_ptr<State> state = begin(std::move(socket));
  state->identity = std::move(identity);
  SSL_set_connect_state(state->ssl.get());
  return TlsStream(std::move(state));
}

TlsStream Tls::answer(FileDescriptor socket) const {
  std::unique_ptr<State> state = begin(std::move(socket));
  state->heard = heard_;
  SSL_set_accept_state(state->ssl.get());
  return TlsStream(std::move(state));
}

}  // namespace symfuse::detail
