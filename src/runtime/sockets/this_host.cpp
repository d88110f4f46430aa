#include "runtime/sockets/this_host.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <sstream>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

std::span<const unsigned char> address_bytes(const sockaddr* address, int family) {
  if (family == AF_INET6) return reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr.s6_addr;
  return {reinterpret_cast<const unsigned char*>(&reinterpret_cast<const sockaddr_in*>(address)->sin_addr), 4};
}

Interface describe(const ifaddrs& entry, int family) {
  Interface found{entry.ifa_name, IpAddress::loopback(), 0};  // An IPv4 address replaces the last four bytes.
  std::ranges::copy_backward(address_bytes(entry.ifa_addr, family), found.address.bytes.end());
  if (family == AF_INET6) found.address.scope = reinterpret_cast<const sockaddr_in6*>(entry.ifa_addr)->sin6_scope_id;
  for (const unsigned char byte : address_bytes(entry.ifa_netmask, family)) found.prefix_bits += std::popcount(byte);
  return found;
}

/// /proc/net shows an address as 32-bit numbers in the host's byte order.
std::string as_in_proc(const Endpoint& end) {
  const auto words = std::bit_cast<std::array<std::uint32_t, 4>>(end.address.bytes);
  std::string text;
  for (const std::uint32_t word : std::span(words).last(end.address.is_v4() ? 1 : 4))
    text += fmt::format("{:08X}", word);
  return fmt::format("{}:{:04X}", text, end.port);
}

}  // namespace

std::vector<Interface> list_interfaces() {
  ifaddrs* entry = nullptr;
  if (::getifaddrs(&entry) != 0) fail_system("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> all(entry, ::freeifaddrs);
  std::vector<Interface> interfaces;
  for (; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((family == AF_INET || family == AF_INET6) && (entry->ifa_flags & IFF_UP) != 0)
      interfaces.push_back(describe(*entry, family));
  }
  std::ranges::stable_sort(interfaces, {}, [](const Interface& each) {
    return std::pair{!each.address.is_v4(), each.address.scope != 0};
  });
  return interfaces;
}

std::vector<std::string> list_rdma_ports() {
  using Folder = std::filesystem::directory_iterator;
  std::vector<std::string> ports;
  std::error_code none;
  for (const auto& card : Folder("/sys/class/infiniband", none)) {
    for (const auto& port : Folder(card.path() / "ports", none))
      ports.push_back(fmt::format("{}:{}", card.path().filename().native(), port.path().filename().native()));
  }
  std::ranges::sort(ports);
  return ports;
}

std::optional<uid_t> user_at_other_end(const FileDescriptor& socket) {
  const Endpoint own = local_end(socket);
  const std::string ends = fmt::format(" {} {} ", as_in_proc(remote_end(socket)), as_in_proc(own));
  // The table is no snapshot, and may skip a line while other connections come and go.
  for (int tries = 0; tries < 3; ++tries) {
    std::ifstream table(own.address.is_v4() ? "/proc/net/tcp" : "/proc/net/tcp6");
    if (!table) fail_system("read /proc to see who has connected, as a job without SYMFUSE_TOKEN must");
    for (std::string line; std::getline(table, line);) {
      const std::size_t found = line.find(ends);
      if (found == std::string::npos) continue;
      std::istringstream fields(line.substr(found + ends.size()));
      std::string skipped;
      uid_t user = 0;
      ino_t inode = 0;  // A socket that no process holds any more has none, and shows as root's.
      fields >> skipped >> skipped >> skipped >> skipped >> user >> skipped >> inode;
      if (inode != 0) return user;
    }
  }
  return std::nullopt;
}

}  // namespace symfuse::detail
