#include "kt_layer.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <sstream>
#include <stdexcept>
#include <system_error>

namespace bench {
namespace {

constexpr const char* kCommandVariable = "BENCH_KT_KERNEL";

std::span<const std::byte> bytes_of(const symfuse::ConstTensorView& view) {
  return {static_cast<const std::byte*>(view.data()),
          static_cast<std::size_t>(view.size(0) * view.stride(0) * size_of(view.dtype()))};
}

}  // namespace

bool KtLayer::can_run(const symfuse::Team& world, const std::string& format) {
  const bool has_format = !format.ends_with("fp4") && !format.ends_with("1_0") && !format.ends_with("2_0");
  return std::getenv(kCommandVariable) != nullptr && has_format && world.isa() != "portable" && world.isa() != "neon";
}

KtLayer::KtLayer(const symfuse::Team& world, const MoeShape& shape, const Experts& experts, int64_t most_tokens)
    : hidden_(shape.hidden) {
  std::ostringstream words;
  words << "exec " << std::getenv(kCommandVariable) << ' ' << world.isa() << ' ' << experts.weights.down.format;
  for (const int64_t number :
       {int64_t{world.threads()}, shape.experts, shape.hidden, shape.intermediate, shape.slots, most_tokens}) {
    words << ' ' << number;
  }
  const std::string command = words.str();
  int ends[2];
  process_ = ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 ? ::fork() : -1;
  if (process_ < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot start kt-kernel");
  }
  if (process_ == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);  // While it is stopped, it would not notice that its socket has closed.
    ::dup2(ends[1], STDIN_FILENO);
    ::execl("/bin/sh", "sh", "-c", command.c_str(), nullptr);
    ::_exit(127);
  }
  ::close(ends[1]);
  socket_ = ends[0];
  send(bytes_of(experts.weights.gate_up.data));
  send(bytes_of(experts.weights.down.data));
  start_batch(Batch(world, shape, 1));  // Waits until it has loaded, and leaves it stopped.
}

KtLayer::~KtLayer() {
  ::kill(process_, SIGKILL);
  ::waitpid(process_, nullptr, 0);
  ::close(socket_);
}

std::vector<float> KtLayer::start_batch(const Batch& batch) const {
  send({});
  send(bytes_of(batch.x()));
  send(bytes_of(batch.expert_weights()));
  return run(bytes_of(batch.expert_ids()));
}

Contender KtLayer::with_new_routes(const Batch& batch, int calls) const {
  return {"kt-kernel", [this, calls, own = std::make_shared<Batch>(batch)] {
            std::vector<std::byte> ids;
            for (int call = 0; call < calls; ++call) {
              own->reroute();
              const std::span<const std::byte> next = bytes_of(own->expert_ids());
              ids.insert(ids.end(), next.begin(), next.end());
            }
            run(ids);
            return calls;
          }};
}

void KtLayer::send(std::span<const std::byte> message) const {
  ::kill(process_, SIGCONT);
  const int64_t length = std::ssize(message);
  for (std::span<const std::byte> rest : {std::span<const std::byte>(std::as_bytes(std::span(&length, 1))), message}) {
    while (!rest.empty()) {
      const ssize_t sent = ::send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
      if (sent < 0) throw std::runtime_error("kt-kernel's process has failed");
      rest = rest.subspan(sent);
    }
  }
}

std::vector<float> KtLayer::run(std::span<const std::byte> expert_ids) const {
  send(expert_ids);
  std::vector<float> out(hidden_);
  const auto bytes = static_cast<ssize_t>(out.size() * sizeof(float));
  if (::recv(socket_, out.data(), bytes, MSG_WAITALL) != bytes)
    throw std::runtime_error("kt-kernel's process has failed");
  ::kill(process_, SIGSTOP);
  return out;
}

}  // namespace bench
