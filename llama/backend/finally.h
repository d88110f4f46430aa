#pragma once

#include <utility>

namespace symfuse::llama {

/// Runs a step as a scope ends, in whichever way.
template <class Step>
class Finally {
 public:
  explicit Finally(Step step) : step_(std::move(step)) {}
  Finally(const Finally&) = delete;
  Finally& operator=(const Finally&) = delete;
  ~Finally() { step_(); }

 private:
  const Step step_;
};

}  // namespace symfuse::llama
