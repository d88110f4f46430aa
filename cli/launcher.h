#pragma once

#include <functional>
#include <optional>
#include <string>

namespace symfuse::cli {

/// A free loopback port, kept from other programs for as long as this lives, and a token for the job that meets there.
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

/// Sets the variables that `symfuse::init` reads. Without a token, the environment's own stands.
void export_identity(int pe, int pes, const std::string& rendezvous, const std::optional<std::string>& token);

/// How a PE ended.
struct Ending {
  int pe = 0;
  int status = 0;  ///< As a shell gives it: 128 + the signal, if one killed it.
  int signal = 0;
  bool interrupted = false;  ///< By a signal that the launcher passed on.
};

/// Runs `body(pe)` in a child process for each of `count` PEs from `first_pe`, and waits for them all. Returns the
/// first failure, or a status of 0.
///
/// Signals are passed on. After a failure the others get two seconds to report it, and are then ended. The children
/// die with this process, which must have no other threads.
Ending launch(int first_pe, int count, const std::function<int(int pe)>& body);

}  // namespace symfuse::cli
