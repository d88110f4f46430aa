#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <symfuse/symfuse.h>

namespace symfuse::test {

using std::int64_t;
using namespace std::chrono_literals;

/// Null unsets it. No other thread may be running.
void set_variable(const char* name, const char* value);

/// `tcp://127.0.0.1:port`, with a port that was free a moment ago.
std::string free_rendezvous();

/// Forks a process for each PE and gives it the options to join with. Returns the exit statuses as a shell shows them:
/// 0, 1 if an expectation failed there or an exception escaped, or 128 + a signal. A PE that has stopped itself is
/// killed once the others have ended.
std::vector<int> run_processes(int pes, const std::function<void(InitOptions)>& body);

/// `run_processes` for PEs that join, run `body`, and must all succeed.
void run_job(int pes, const std::function<void(Team&)>& body, const InitOptions& options = {});

inline constexpr int kKilled = 128 + 9;

/// Has this process killed a moment from now.
void kill_self_after(std::chrono::microseconds delay);

/// Expects `call` to throw an `Error` with this code, this PE at fault, and all of `phrases` in its message.
void expect_error(const std::function<void()>& call, ErrorCode code, std::optional<int> pe,
                  const std::vector<std::string>& phrases);

/// Expects `call` to report the loss of `pe` within two seconds.
void expect_lost(const std::function<void()>& call, int pe);

/// Tests that run on PEs that are threads, once for each transport.
class OnEachTransport : public testing::TestWithParam<const char*> {
 protected:
  static void run(int pes, const std::function<void(Team&)>& body, InitOptions options = {}) {
    options.transport = GetParam();
    options.timeout = 120s;
    // Over a network a PE's memory leaves with it, so all stay until the last is done.
    const auto stay = [&](Team& world) {
      body(world);
      try {
        world.barrier();
      } catch (const Error& error) {
        if (error.code() != ErrorCode::kClosed && error.code() != ErrorCode::kAborted) throw;
      }
    };
    run_threads(pes, stay, options);
  }
};

/// "tls", or "ucx" if SYMFUSE_TRANSPORT says so. Either is "network" in the name of a test.
const char* network_transport();
std::string name_in_tests(const std::string& transport);

#define SYMFUSE_ON_EACH_TRANSPORT(Suite)                                                    \
  using Suite = OnEachTransport;                                                            \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("shm", "delayed", network_transport()), \
                           [](const auto& test) { return name_in_tests(test.param); })

/// Whether the test under way runs over a network, where starting a job and passing a message take far longer.
bool is_over_network();

/// Sanitizers slow a program down, so long loops shrink under them.
#ifdef SYMFUSE_SANITIZED
inline constexpr int kSlowdown = 20;
#else
inline constexpr int kSlowdown = 1;
#endif

}  // namespace symfuse::test
