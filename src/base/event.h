#pragma once

#include <sys/eventfd.h>

#include "base/errors.h"
#include "base/file_descriptor.h"

namespace symfuse::detail {

/// An eventfd that never blocks, with which one thread wakes another from `poll`.
inline FileDescriptor open_event() {
  FileDescriptor event(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event) fail_system("open an eventfd");
  return event;
}

}  // namespace symfuse::detail
