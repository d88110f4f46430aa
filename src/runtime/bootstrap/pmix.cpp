// The module libsymfuse-pmix.

#include "runtime/bootstrap/pmix.h"

#include <pmix.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <future>
#include <memory>
#include <tuple>

#include "base/errors.h"
#include "base/module.h"

namespace symfuse::detail {
namespace {

void check(pmix_status_t status, std::string_view action) {
  if (status != PMIX_SUCCESS) fail(ErrorCode::kSystem, "init: PMIx cannot {}: {}", action, PMIx_Error_string(status));
}

/// The process stays connected until it exits: after a PMIx_Finalize, a later MPI_Init would find the job's data gone.
/// And mpirun takes an exit without one for a failure.
pmix_proc_t connect_once() {
  static const pid_t owner = ::getpid();
  static const pmix_proc_t self = [] {
    pmix_proc_t proc{};
    check(PMIx_Init(&proc, nullptr, 0), "reach its server");
    const auto disconnect = [] {
      if (::getpid() == owner) PMIx_Finalize(nullptr, 0);
    };
    std::atexit(disconnect);
    std::at_quick_exit(disconnect);
    return proc;
  }();
  return self;
}

class Client {
 public:
  explicit Client(Identity identity) : identity_(std::move(identity)) {}

  void all_gather(std::span<std::byte> all, std::span<const std::byte> mine) {
    // Keys outlive a client, so the count runs on through all of the process's jobs.
    static std::atomic<int> rounds = 0;
    const std::string key = fmt::format("symfuse.{}", rounds++);
    pmix_value_t value{};
    value.type = PMIX_BYTE_OBJECT;
    value.data.bo = {const_cast<char*>(reinterpret_cast<const char*>(mine.data())), mine.size()};
    check(PMIx_Put(PMIX_GLOBAL, key.c_str(), &value), "store a value");
    check(PMIx_Commit(), "publish a value");
    fence(key);
    for (int pe = 0; pe < identity_.pes; ++pe) {
      if (!read(pe, key, all.subspan(pe * mine.size(), mine.size()))) {
        throw Error(ErrorCode::kPeerLost, fmt::format("init: PE {} is not in this call of init", pe), pe);
      }
    }
  }

 private:
  using Outcome = std::promise<pmix_status_t>;

  /// The blocking call could be neither interrupted nor given a deadline.
  void fence(const std::string& key) {
    auto outcome = std::make_unique<Outcome>();
    std::future<pmix_status_t> status = outcome->get_future();
    const auto on_done = [](pmix_status_t result, void* promise) {
      std::unique_ptr<Outcome>(static_cast<Outcome*>(promise))->set_value(result);
    };
    static const pmix_info_t collect = flag(PMIX_COLLECT_DATA);
    const pmix_status_t started = PMIx_Fence_nb(nullptr, 0, &collect, 1, on_done, outcome.get());
    if (started == PMIX_OPERATION_SUCCEEDED) return;
    check(started, "start a fence");
    std::ignore = outcome.release();
    for (const Deadline deadline = identity_.deadline();
         status.wait_for(deadline.nap()) != std::future_status::ready;) {
      if (deadline.passed()) throw_for_the_missing(ErrorCode::kTimeout, "timed out waiting for", key);
    }
    if (status.get() != PMIX_SUCCESS) throw_for_the_missing(ErrorCode::kPeerLost, "lost", key);
  }

  [[noreturn]] void throw_for_the_missing(ErrorCode code, std::string_view what, const std::string& key) {
    for (int pe = 0; pe < identity_.pes; ++pe) {
      if (!get(pe, key)) throw Error(code, fmt::format("init: {} PE {} under {}", what, pe, identity_.launcher), pe);
    }
    fail(code, "init: {} the PMIx server of {}", what, identity_.launcher);
  }

  static pmix_info_t flag(std::string_view name) {
    pmix_info_t info{};
    name.copy(info.key, PMIX_MAX_KEYLEN);
    info.value.type = PMIX_BOOL;
    info.value.data.flag = true;
    return info;
  }

  /// Our keys hold only bytes. PMIX_VALUE_RELEASE would call a function that differs from one release to the next.
  struct Release {
    void operator()(pmix_value_t* value) const {
      if (value->type == PMIX_BYTE_OBJECT) std::free(value->data.bo.bytes);
      std::free(value);
    }
  };

  /// Null unless this host's server has it already.
  std::unique_ptr<pmix_value_t, Release> get(int pe, const std::string& key) const {
    pmix_proc_t owner = self_;
    owner.rank = pe;
    const pmix_info_t now = flag(PMIX_IMMEDIATE);
    pmix_value_t* value = nullptr;
    if (PMIx_Get(&owner, key.c_str(), &now, 1, &value) != PMIX_SUCCESS) return nullptr;
    return std::unique_ptr<pmix_value_t, Release>(value);
  }

  bool read(int pe, const std::string& key, std::span<std::byte> part) const {
    const auto value = get(pe, key);
    if (!value || value->type != PMIX_BYTE_OBJECT || value->data.bo.size != part.size()) return false;
    std::memcpy(part.data(), value->data.bo.bytes, part.size());
    return true;
  }

  const Identity identity_;
  const pmix_proc_t self_ = connect_once();
};

}  // namespace

SYMFUSE_MODULE_ENTRY AllGather* symfuse_join_pmix(const Identity& identity) {
  return new AllGather([client = Client(identity)](auto all, auto mine) mutable { client.all_gather(all, mine); });
}

}  // namespace symfuse::detail
