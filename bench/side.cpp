#include "side.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace bench {
namespace {

using namespace std::chrono_literals;

struct Request {
  int64_t tokens;
  int64_t calls;
};

/// In place of the size of a part to gather, it says that the PE is ready for requests.
constexpr int64_t kReady = -1;

void send_bytes(int socket, const void* data, std::size_t bytes) {
  if (::send(socket, data, bytes, MSG_NOSIGNAL) != static_cast<ssize_t>(bytes))
    throw std::runtime_error("a PE has failed");
}

bool try_to_receive(int socket, void* data, std::size_t bytes) {
  return bytes == 0 || ::recv(socket, data, bytes, MSG_WAITALL) == static_cast<ssize_t>(bytes);
}

void receive_bytes(int socket, void* data, std::size_t bytes) {
  if (!try_to_receive(socket, data, bytes)) throw std::runtime_error("a PE has failed");
}

void run_pe(int socket, const CorePair& cores, int pe, int pes,
            const std::function<Sampler(const symfuse::Team&)>& prepare) {
  const auto all_gather = [socket](std::span<std::byte> all, std::span<const std::byte> mine) {
    const int64_t bytes = std::ssize(mine);
    send_bytes(socket, &bytes, sizeof bytes);
    send_bytes(socket, mine.data(), mine.size());
    receive_bytes(socket, all.data(), all.size());
  };
  run_on(cores);
  const symfuse::Team world =
      symfuse::init({.pe = pe, .pes = pes, .all_gather = all_gather, .threads = 2 / pes, .bind = true});
  const Sampler sampler = prepare(world);
  // A caller that is free to move may wake on its worker's core, and the two then share it for milliseconds.
  run_on({&cores[pe], 1});
  send_bytes(socket, &kReady, sizeof kReady);
  for (Request request{}; try_to_receive(socket, &request, sizeof request);) {
    const Sample sample = sampler(request.tokens, static_cast<int>(request.calls));
    send_bytes(socket, &sample, sizeof sample);
  }
}

bool has_running_thread(pid_t process) {
  for (const auto& thread : std::filesystem::directory_iterator("/proc/" + std::to_string(process) + "/task")) {
    std::string status;
    std::getline(std::ifstream(thread.path() / "stat"), status);
    if (status.find(") R ") != std::string::npos) return true;
  }
  return false;
}

}  // namespace

Side::Child::~Child() {
  ::shutdown(socket, SHUT_RDWR);  // Closing is not enough: later children hold copies.
  ::waitpid(pid, nullptr, 0);
  ::close(socket);
}

Side::Side(const CorePair& cores, int pes, const std::function<Sampler(const symfuse::Team&)>& prepare) {
  for (int pe = 0; pe < pes; ++pe) {
    int ends[2];
    const pid_t pid = ::socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 ? ::fork() : -1;
    if (pid < 0) throw std::system_error(errno, std::generic_category(), "cannot start PE " + std::to_string(pe));
    if (pid == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      ::_exit(guarded([&] { run_pe(ends[1], cores, pe, pes, prepare); }));
    }
    ::close(ends[1]);
    children_.push_back(std::make_unique<Child>(pid, ends[0]));
  }
  relay_all_gathers();
  wait_until_asleep();
}

std::vector<Sample> Side::sample(int64_t tokens, int calls) const {
  const Request request{tokens, calls};
  // PE 0 comes last, since it takes the core that sends these.
  for (std::size_t pe = children_.size(); pe-- > 0;) send_bytes(children_[pe]->socket, &request, sizeof request);
  std::vector<Sample> samples;
  for (const auto& child : children_) receive_bytes(child->socket, &samples.emplace_back(), sizeof(Sample));
  wait_until_asleep();
  return samples;
}

void Side::relay_all_gathers() const {
  while (true) {
    std::vector<std::byte> all;
    int64_t bytes = 0;
    for (const auto& child : children_) {
      receive_bytes(child->socket, &bytes, sizeof bytes);
      if (bytes == kReady) continue;
      all.resize(all.size() + bytes);
      receive_bytes(child->socket, all.data() + all.size() - bytes, bytes);
    }
    if (bytes == kReady) return;
    for (const auto& child : children_) send_bytes(child->socket, all.data(), all.size());
  }
}

void Side::wait_until_asleep() const {
  // Every side gets the same pause, which outlasts the 2 ms that a worker spins for. Then the kernel has the last word.
  std::this_thread::sleep_for(3ms);
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  for (const auto& child : children_) {
    while (has_running_thread(child->pid)) {
      if (std::chrono::steady_clock::now() > deadline)
        throw std::runtime_error("process " + std::to_string(child->pid) + " still runs 10 s after its turn");
      std::this_thread::sleep_for(1ms);
    }
  }
}

}  // namespace bench
