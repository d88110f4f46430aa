#include "base/interruptible.h"

#include <utility>

#include "symfuse/error.h"

namespace symfuse::detail {
namespace {

using namespace std::chrono_literals;

thread_local Interruptible* innermost = nullptr;

}  // namespace

Interruptible::Interruptible(const Interrupted& interrupted)
    : interrupted_(interrupted), outer_(std::exchange(innermost, this)) {}

Interruptible::~Interruptible() { innermost = outer_; }

void Interruptible::poll() {
  Interruptible* const self = innermost;
  if (self == nullptr || !self->interrupted_) return;
  const Clock::time_point now = Clock::now();
  if (self->next_question_ == Clock::time_point{}) self->next_question_ = now + 250ms;
  if (now < self->next_question_) return;
  if (self->interrupted_()) throw Error(ErrorCode::kInterrupted, "interrupted");
  self->next_question_ = Clock::now() + 100ms;
}

}  // namespace symfuse::detail
