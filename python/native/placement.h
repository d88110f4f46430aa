#pragma once

#include "binding.h"

namespace symfuse::python {

/// `placement` is a `symfuse.Placement`.
Placement read_placement(nb::handle placement);

}  // namespace symfuse::python
