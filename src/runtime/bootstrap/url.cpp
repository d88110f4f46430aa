#include "runtime/bootstrap/url.h"

#include <algorithm>
#include <charconv>

#include "base/errors.h"

namespace symfuse::detail {

Url::Url(const std::string& text) {
  constexpr std::string_view kScheme = "tcp://";
  const std::size_t colon = text.rfind(':');
  require(text.starts_with(kScheme) && colon > kScheme.size(), "the rendezvous is \"{}\", expected tcp://host:port",
          text);
  host = text.substr(kScheme.size(), colon - kScheme.size());
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const char* const end = text.data() + text.size();
  require(std::from_chars(text.data() + colon + 1, end, port).ptr == end && port >= 1 && port <= 65535,
          "the rendezvous is \"{}\", expected a port from 1 to 65535", text);
}

ResolvedUrl::ResolvedUrl(const std::string& url) : url_(url) {
  const auto [host, port] = Url(url);
  is_a_name_ = !IpAddress::parse(host);
  const Resolved found(host);
  require(!found.addresses.empty(), "cannot resolve the rendezvous \"{}\": {}", url, found.failure);
  for (const IpAddress& address : found.addresses) endpoints_.push_back({address, static_cast<std::uint32_t>(port)});
}

bool ResolvedUrl::is_loopback() const {
  return std::ranges::all_of(endpoints_, &IpAddress::is_loopback, &Endpoint::address);
}

FileDescriptor ResolvedUrl::listen(bool for_other_hosts) const {
  int error = 0;
  for (Endpoint endpoint : endpoints_) {
    if (for_other_hosts && is_a_name_ && endpoint.address.text() == "127.0.1.1")
      endpoint.address = IpAddress::parse("0.0.0.0").value();
    Attempt attempt = listen_at(endpoint);
    if (attempt.socket) return std::move(attempt.socket);
    error = attempt.error;
    if (error == EADDRINUSE) break;  // On its next address, our PEs would still reach whoever has this one.
  }
  fail_system(fmt::format("listen on {}", url_), error);
}

FileDescriptor ResolvedUrl::connect(const Deadline& deadline) const {
  for (const Endpoint& endpoint : endpoints_) {
    if (FileDescriptor socket = connect_to(endpoint, deadline.within(Seconds(5))).socket) return socket;
  }
  return {};
}

}  // namespace symfuse::detail
