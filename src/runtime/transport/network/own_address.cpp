#include "runtime/transport/network/own_address.h"

#include <algorithm>
#include <charconv>

#include "base/errors.h"
#include "runtime/sockets/this_host.h"

namespace symfuse::detail {
namespace {

using Addresses = std::vector<IpAddress>;

/// `setting` is the name of an interface, one of its addresses, or a network with the length of its prefix.
IpAddress named_address(const std::string& setting, const std::vector<Interface>& interfaces) {
  const std::size_t slash = setting.find('/');
  const std::optional<IpAddress> network = IpAddress::parse(setting.substr(0, slash));
  int bits = 128;
  const char* const end = setting.data() + setting.size();
  const bool has_bits = slash == std::string::npos || std::from_chars(&setting[slash + 1], end, bits).ptr == end;
  std::string all;
  for (const auto& [name, address, prefix_bits] : interfaces) {
    if (name == setting || (network && has_bits && 0 <= bits && bits <= 128 && address.is_in(*network, bits)))
      return address;
    all += fmt::format("{}{} ({})", all.empty() ? "" : ", ", name, address.text());
  }
  fail(ErrorCode::kInvalidArgument, "SYMFUSE_INTERFACE is \"{}\", and this host has {}", setting, all);
}

Addresses addresses_of(const std::vector<std::string>& hosts) {
  Addresses addresses;
  for (const std::string& host : hosts)
    std::ranges::copy_if(Resolved(host).addresses, std::back_inserter(addresses), &IpAddress::is_external);
  return addresses;
}

/// Collective. Where PE 0 may be reached: at the address that it has `chosen`, or else at its host's name or at any.
Addresses addresses_of_first_pe(Bootstrap& peers, const IpAddress& chosen, const std::vector<Interface>& interfaces) {
  Addresses own{chosen};
  peers.together([&] {
    if (peers.rank() != 0 || chosen.is_external()) return;
    std::array<char, 256> name{};
    ::gethostname(name.data(), name.size() - 1);
    own = peers.medium.hosts.empty() ? addresses_of({name.data()}) : Addresses();
    for (const Interface& each : interfaces) {
      if (each.address.is_external() && each.address.scope == 0) own.push_back(each.address);
    }
  });
  std::array<IpAddress, 16> most{};
  std::copy_n(own.begin(), std::min(own.size(), most.size()), most.begin());
  most = peers.all_gather(most)[0];
  own.clear();
  std::ranges::copy_if(most, std::back_inserter(own), &IpAddress::is_external);
  return own;
}

/// The address that reaches a host with these `addresses`, or all zeros. Of several, one on a network that this host is
/// on comes first. One that this host has itself says nothing, as Docker gives every host the same.
IpAddress source_towards_host(Addresses addresses, const std::vector<Interface>& interfaces) {
  if (addresses.size() > 1) {
    std::erase_if(addresses,
                  [&](const IpAddress& each) { return std::ranges::count(interfaces, each, &Interface::address) > 0; });
  }
  std::ranges::stable_partition(addresses, [&](const IpAddress& each) {
    return std::ranges::any_of(interfaces,
                               [&](const Interface& own) { return each.is_in(own.address, own.prefix_bits); });
  });
  for (const IpAddress& address : addresses) {
    if (const IpAddress source = source_towards(address); source.is_external()) return source;
  }
  return {};
}

}  // namespace

IpAddress choose_own_address(Bootstrap& peers, const Hosts& hosts, const std::string& interface) {
  if (hosts.all_on_loopback()) return IpAddress::loopback();
  std::vector<Interface> interfaces;
  IpAddress own;
  const auto is_open = [&] { return own == IpAddress(); };
  peers.together([&] {
    interfaces = list_interfaces();
    own = interface.empty() ? source_towards_host(addresses_of(peers.medium.hosts), interfaces)
                            : named_address(interface, interfaces);
  });

  const Addresses of_first_pe = addresses_of_first_pe(peers, own, interfaces);
  peers.together([&] {
    if (is_open() && !hosts.is_on_loopback_with(0)) own = source_towards_host(of_first_pe, interfaces);
  });

  const Addresses chosen = peers.all_gather(own);
  peers.together([&] {
    const auto other = std::ranges::find_if(chosen, &IpAddress::is_external);
    if (is_open() && other != chosen.end()) own = source_towards(*other);
    require(!is_open(), "no route leads to the other hosts; SYMFUSE_INTERFACE can name their network");
  });
  return own;
}

}  // namespace symfuse::detail
