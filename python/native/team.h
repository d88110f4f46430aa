#pragma once

#include <unistd.h>

#include <cstddef>
#include <map>
#include <memory>

#include "binding.h"

namespace symfuse::python {

struct Allocation;

/// A forked child has none of the job's threads and does not speak for the PE, so it must never end the job.
template <class T>
std::shared_ptr<T> owned_by_this_process(T* object) {
  return {object, [owner = ::getpid()](T* owned) {
            if (::getpid() == owner) delete owned;
          }};
}

/// What the Python objects of one job share. The GIL guards it.
struct Job {
  Team world;
  /// Symmetric arrays are plain arrays in Python, and are recognized by their addresses.
  std::map<const std::byte*, std::weak_ptr<Allocation>> allocations{};
};

/// The buffers of asynchronous transfers, which must live until those are complete. They are apart from the `Job`
/// because a symmetric array among them holds that.
class Loans {
 public:
  explicit Loans(std::shared_ptr<Job> job) : job_(std::move(job)) {}
  Loans(const Loans&) = delete;
  Loans& operator=(const Loans&) = delete;
  ~Loans();

  void add(nb::handle buffer) { buffers_.push_back(nb::borrow(buffer)); }
  bool empty() const { return buffers_.empty(); }
  /// Completes this PE's transfers, and lets their buffers go.
  void quiet(const Team& team);

 private:
  std::shared_ptr<Job> job_;
  std::vector<nb::object> buffers_;
};

struct TeamHandle {
  std::shared_ptr<Job> job;
  std::shared_ptr<Loans> loans;
  Team team;
};

}  // namespace symfuse::python
