// Which bootstrap a job uses.

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/module.h"
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/bootstrap/pmix.h"
#include "runtime/bootstrap/rendezvous.h"
#include "runtime/bootstrap/torch_store.h"

namespace symfuse::detail {
namespace {

class CallbackBootstrap final : public Bootstrap {
 public:
  CallbackBootstrap(const Identity& identity, AllGather all_gather, const std::optional<std::string>& store_host = {})
      : Bootstrap(identity.pe, identity.pes), all_gather_(std::move(all_gather)) {
    medium = store_host ? Medium{Medium::Exposure::kOpen, {*store_host}}
                        : Medium{Medium::Exposure::kLaunchers, launcher_hosts()};
    std::erase(medium.hosts, "");
  }

  void all_gather_bytes(std::span<std::byte> all, std::span<const std::byte> mine) override { all_gather_(all, mine); }

 private:
  AllGather all_gather_;
};

}  // namespace

std::unique_ptr<Bootstrap> make_bootstrap(const Identity& identity, const InitOptions& options) {
  if (options.all_gather) return std::make_unique<CallbackBootstrap>(identity, options.all_gather, options.store_host);
  if (identity.pes == 1) {
    return std::make_unique<CallbackBootstrap>(identity, [](std::span<std::byte> all, std::span<const std::byte> mine) {
      std::copy(mine.begin(), mine.end(), all.begin());
    });
  }
  if (identity.launcher == "symfuse" || !identity.rendezvous.empty()) {
    return identity.pe == 0 ? host_rendezvous(identity) : join_rendezvous(identity);
  }
  if (identity.launcher == "torchrun") return join_torch_store(identity);
  require(identity.has_pmix, "this {} offers no PMIx, so the PEs need SYMFUSE_RENDEZVOUS and SYMFUSE_TOKEN{}",
          identity.launcher, identity.launcher == "srun" ? "; or try srun --mpi=pmix" : "");
  const auto join =
      load_module<JoinPmix>("pmix", "symfuse_join_pmix", fmt::format("a job under {} needs PMIx", identity.launcher));
  return std::make_unique<CallbackBootstrap>(identity, *std::unique_ptr<AllGather>(join(identity)));
}

}  // namespace symfuse::detail
