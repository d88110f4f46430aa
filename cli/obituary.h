#pragma once

#include <string>
#include <vector>

namespace symfuse::cli {

/// Tells the PEs that are still joining which one has ended first, so that they do not wait for it. The library's `Run`
/// is the other side.
class Obituary {
 public:
  Obituary();
  Obituary(const Obituary&) = delete;
  Obituary& operator=(const Obituary&) = delete;
  ~Obituary();

  /// Under which the PEs look for it.
  const std::string& name() const { return name_; }

  /// Only the first counts.
  void announce(int pe);

 private:
  std::string name_;
  std::vector<int> sockets_;
};

}  // namespace symfuse::cli
