#include "base/interruptible.h"

#include <utility>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

using namespace std::chrono_literals;

thread_local Interruptible* innermost = nullptr;

}  // namespace

Interruptible::Interruptible(const Interrupted* interrupted) : interrupted_(interrupted), outer_(innermost) {
  require(outer_ == nullptr || !outer_->asking_ || outer_->interrupted_ != interrupted,
          "a signal handler cannot call into the job whose computation it has interrupted");
  innermost = this;
}

Interruptible::~Interruptible() { innermost = outer_; }

void Interruptible::poll() {
  Interruptible* const self = innermost;
  if (self == nullptr || self->interrupted_ == nullptr || !*self->interrupted_) return;
  const Clock::time_point now = Clock::now();
  if (self->next_question_ == Clock::time_point{}) self->next_question_ = now + 250ms;
  if (now < self->next_question_) return;
  self->asking_ = true;
  const bool stop = (*self->interrupted_)();
  self->asking_ = false;
  self->next_question_ = Clock::now() + 100ms;
  if (stop) throw Error(ErrorCode::kInterrupted, "interrupted");
}

}  // namespace symfuse::detail
