#include "runtime/bootstrap/torch_store.h"

#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <thread>

#include "base/errors.h"
#include "runtime/bootstrap/url.h"

namespace symfuse::detail {
namespace {

using namespace std::chrono_literals;

enum class Verb : std::uint8_t { kValidate = 0, kSet = 1, kGet = 3, kCheck = 5 };
constexpr std::uint32_t kPassword = 0x3c85f7ce;
constexpr std::uint8_t kPresent = 0;
constexpr std::uint64_t kLongestValue = kMiB;
constexpr const char* kLatestJob = "/symfuse/latest";

/// Requests, one after another. Numbers are in the host's byte order, and a string follows its 64-bit length.
class Requests {
 public:
  template <class Number>
  Requests& number(Number value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }

  Requests& text(std::string_view value) {
    number<std::uint64_t>(value.size()).bytes_ += value;
    return *this;
  }

  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(bytes_)); }

 private:
  std::string bytes_;
};

std::string variable(const char* name, const char* fallback = nullptr) {
  const char* const value = std::getenv(name);
  require(value != nullptr || fallback != nullptr, "torchrun has not set {}", name);
  return value != nullptr ? value : fallback;
}

class TorchStore final : public Bootstrap {
 public:
  TorchStore(const Identity& identity, FileDescriptor socket, std::string url)
      : Bootstrap(identity.pe, identity.pes), identity_(identity), url_(std::move(url)), socket_(std::move(socket)) {
    if (!socket_) lost();
    send(Requests().number(Verb::kValidate).number(kPassword));
    std::random_device entropy;
    const std::string name = fmt::format("{:08x}{:08x}", entropy(), entropy());
    rank() == 0 ? lead(name) : follow(name);
  }

  void all_gather_bytes(std::span<std::byte> all, std::span<const std::byte> mine) override {
    const std::string round = std::to_string(++round_);
    set(key(round, rank()), {reinterpret_cast<const char*>(mine.data()), mine.size()});
    const std::vector<std::string> parts = await_everyone(round);
    for (int pe = 0; pe < size(); ++pe) {
      if (parts[pe].size() != mine.size()) {
        throw Error(ErrorCode::kMismatch, fmt::format("init: PE {} runs another release of symfuse", pe), pe);
      }
      std::memcpy(all.data() + pe * mine.size(), parts[pe].data(), mine.size());
    }
  }

 private:
  std::string key(std::string_view topic, int pe) const { return fmt::format("/symfuse/{}/{}/{}", job_, topic, pe); }

  /// The store outlives restarts and earlier jobs, and the hosts need not have counted those alike. So every PE makes
  /// up a name. PE 0's is the job's, and the others know that it is not a stale one when it answers to theirs.
  void lead(const std::string& name) {
    job_ = name;
    set(key("name", 0), name);
    set(kLatestJob, name);
    const std::vector<std::string> names = await_everyone("name");
    for (int pe = 1; pe < size(); ++pe) set(key(names[pe], pe), "welcome");
  }

  void follow(const std::string& name) {
    await([&] {
      if (!absent({kLatestJob}).empty()) return std::vector{0};
      job_ = get({kLatestJob})[0];
      set(key("name", rank()), name);
      if (absent({key(name, rank())}).empty()) return std::vector<int>{};
      const std::vector<int> missing = absent(keys("name"));
      return missing.empty() ? std::vector{0} : missing;
    });
  }

  std::vector<std::string> keys(std::string_view topic) const {
    std::vector<std::string> all(size());
    for (int pe = 0; pe < size(); ++pe) all[pe] = key(topic, pe);
    return all;
  }

  std::vector<std::string> await_everyone(std::string_view topic) const {
    const std::vector<std::string> all = keys(topic);
    await([&] { return absent(all); });
    return get(all);
  }

  /// Polls, since the store's own wait could not say who is missing.
  void await(FunctionRef<std::vector<int>()> find_missing) const {
    const Deadline deadline = identity_.deadline();
    for (auto pause = 200us;; pause = std::min<std::chrono::microseconds>(2 * pause, 50ms)) {
      const std::vector<int> missing = find_missing();
      if (missing.empty()) return;
      if (deadline.passed()) {
        throw Error(ErrorCode::kTimeout,
                    fmt::format("init: timed out waiting for {} under torchrun", name_pes(missing)), missing.front());
      }
      std::this_thread::sleep_for(pause);
    }
  }

  void set(std::string_view key, std::string_view value) const {
    send(Requests().number(Verb::kSet).text(key).text(value));
  }

  /// The indices of those that have no value yet.
  std::vector<int> absent(const std::vector<std::string>& keys) const {
    Requests checks;
    for (const std::string& key : keys) checks.number(Verb::kCheck).number<std::uint64_t>(1).text(key);
    send(checks);
    std::vector<int> indices;
    for (int index = 0; index < std::ssize(keys); ++index) {
      if (receive<std::uint8_t>() != kPresent) indices.push_back(index);
    }
    return indices;
  }

  std::vector<std::string> get(const std::vector<std::string>& keys) const {
    Requests gets;
    for (const std::string& key : keys) gets.number(Verb::kGet).text(key);
    send(gets);
    std::vector<std::string> values(keys.size());
    for (std::string& value : values) {
      const auto length = receive<std::uint64_t>();
      if (length > kLongestValue) lost();
      value.resize(length);
      receive(std::as_writable_bytes(std::span(value)));
    }
    return values;
  }

  void send(const Requests& requests) const {
    if (!send_all(socket_, requests.bytes(), identity_.deadline())) lost();
  }

  void receive(std::span<std::byte> bytes) const {
    if (!receive_all(socket_, bytes, identity_.deadline())) lost();
  }

  template <class Number>
  Number receive() const {
    Number value{};
    receive(std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

  [[noreturn]] void lost() const { fail(ErrorCode::kSystem, "init: torchrun's store at {} does not answer", url_); }

  const Identity identity_;
  const std::string url_;
  const FileDescriptor socket_;
  std::string job_;
  int round_ = 0;
};

}  // namespace

std::unique_ptr<Bootstrap> join_torch_store(const Identity& identity, FileDescriptor socket, std::string url) {
  return std::make_unique<TorchStore>(identity, std::move(socket), std::move(url));
}

std::unique_ptr<Bootstrap> join_torch_store(const Identity& identity) {
  require(variable("TORCHELASTIC_USE_AGENT_STORE", "") == "True",
          "this torchrun shares no store, so the PEs need SYMFUSE_RENDEZVOUS and SYMFUSE_TOKEN");
  const std::string url = fmt::format("tcp://[{}]:{}", variable("MASTER_ADDR"), variable("MASTER_PORT"));
  FileDescriptor socket = ResolvedUrl(url).connect(identity.deadline());
  const Medium medium{Medium::Exposure::kOpen, {socket ? remote_end(socket).address.text() : ""}};
  std::unique_ptr<Bootstrap> store = join_torch_store(identity, std::move(socket), url);
  store->medium = medium;
  return store;
}

}  // namespace symfuse::detail
