#pragma once

#include <string>

namespace symfuse::llama {

/// A free port on loopback and a random token, for a job that no other command joins.
class PrivateRendezvous {
 public:
  PrivateRendezvous();
  PrivateRendezvous(const PrivateRendezvous&) = delete;
  PrivateRendezvous& operator=(const PrivateRendezvous&) = delete;
  ~PrivateRendezvous();

  const std::string& url() const { return url_; }
  const std::string& token() const { return token_; }

 private:
  int socket_;
  std::string url_;
  std::string token_;
};

}  // namespace symfuse::llama
