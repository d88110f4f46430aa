#include "runtime/transport/network/wire_choice.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/errors.h"
#include "base/resources.h"
#include "runtime/sockets/this_host.h"
#include "runtime/transport/network/own_address.h"
#include "runtime/transport/network/tls_wire.h"
#include "runtime/transport/network/ucx_wire.h"

namespace symfuse::detail {
namespace {

/// Beside one for each connection. UCX aborts if it runs out while it opens its devices.
constexpr int64_t kDescriptorsToStart = 32;

/// A lane carries about 2 GB/s, so four fill a link of 50 Gbit/s. A large job has fewer, to spare file descriptors.
constexpr int kMostLanes = 4;
constexpr int kConnectionsForLanes = 256;

/// The key comes from a random part of every PE, so no two jobs have the same, and from the token. On a private medium
/// the parts are enough. What the medium says of the others' tokens only serves the error: it may have been forged.
Secret agree_on_secret(Bootstrap& peers, const Hosts& hosts, const std::string& token) {
  struct Part {
    Key random;
    unsigned char has_token;
  };
  Part mine{{}, !token.empty()};
  peers.together([&] { mine.random = random_key(); });
  std::vector<Part> parts = peers.all_gather(mine);
  parts[peers.rank()] = mine;

  const Medium::Exposure exposure = peers.medium.exposure;
  const auto pe = static_cast<int>(std::ranges::find(parts, 0, &Part::has_token) - parts.begin());
  const auto lacks_token = [&](std::string_view why) {
    return Error(ErrorCode::kInvalidArgument, fmt::format("init: PE {} has no SYMFUSE_TOKEN, {}", pe, why), pe);
  };
  Secret secret{{}, /*is_public=*/exposure == Medium::Exposure::kOpen && token.empty()};
  if (pe < peers.size() && std::ranges::any_of(parts, &Part::has_token))
    throw lacks_token("and others have one; set it on every host, or have mpirun pass it on with -x SYMFUSE_TOKEN");
  if (secret.is_public && !hosts.all_on_loopback())
    throw lacks_token(
        fmt::format("which PEs on several hosts need if they meet in PyTorch's store; {}", kHowToMakeAToken));

  const bool needs_token = !token.empty() && exposure != Medium::Exposure::kEncrypted;
  peers.together(
      [&] { secret.key = derive_key(needs_token ? key_of_token(token) : Key{}, std::as_bytes(std::span(parts))); });
  return secret;
}

std::string name_of_job(const Secret& secret) {
  const Key name = derive_key(secret.key, std::as_bytes(std::span(std::string_view("the job's name"))));
  return fmt::format("{:02x}", fmt::join(std::span(name).first(8), ""));
}

/// Its TCP stays on the interface of `address`. An RDMA card is a fabric of its own.
std::string devices_for_ucx(const IpAddress& address) {
  if (address.is_loopback()) return "lo";
  std::vector<std::string> devices = list_rdma_ports();
  for (const Interface& each : list_interfaces()) {
    if (each.address == address) devices.push_back(each.name.substr(0, each.name.find(':')));  // eth0:1 is eth0's.
  }
  return fmt::format("{}", fmt::join(devices, ","));
}

}  // namespace

OpenWire choose_wire(Bootstrap& peers, const Hosts& hosts, const Identity& identity, const Tuning& tuning,
                     int fewest_threads) {
  const bool is_ucx = tuning.transport == "ucx";
  const auto others = static_cast<int>(hosts.others().size());
  const int lanes =
      is_ucx ? 1 : std::clamp(std::min(fewest_threads, kConnectionsForLanes / hosts.pes()), 1, kMostLanes);
  peers.together([&] {
    require(is_ucx || tuning.transport == "auto" || tuning.transport == "tls" || hosts.is_neighbour(0),
            "it cannot share memory with PE 0, which SYMFUSE_TRANSPORT={} needs", tuning.transport);
    check_descriptors("the network", kDescriptorsToStart + int64_t{lanes} * others);
  });
  const IpAddress address = choose_own_address(peers, hosts, tuning.interface);
  if (is_ucx) {
    return [address, pes = hosts.pes()](Wire::Listener& listener) {
      return open_ucx_wire({pes, devices_for_ucx(address)}, listener);
    };
  }
  const Secret secret = agree_on_secret(peers, hosts, identity.token);
  const TlsOptions options{hosts.pe(), hosts.pes(), others, lanes, address, tuning.ports, secret, name_of_job(secret)};
  return [options](Wire::Listener& listener) { return open_tls_wire(options, listener); };
}

}  // namespace symfuse::detail
