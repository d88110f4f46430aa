#pragma once

#include <string>
#include <vector>

#include "binding.h"

namespace symfuse::python {

/// The arrays behind the `Weight`s that it has read, which are valid for as long as it holds them.
class HeldWeights {
 public:
  /// `weight` is a `symfuse.Weight`, which errors call `name`.
  Weight read(const std::string& name, nb::handle weight);
  void release() { arrays_.clear(); }

 private:
  ConstTensorView hold(const std::string& name, nb::handle array);

  std::vector<nb::object> arrays_;
};

/// The argument `quantize`, which may be None.
Quantization quantization(nb::handle quantize);
Arithmetic arithmetic_of(nb::handle arithmetic);

nb::tuple to_tuple(const Dims& shape);

}  // namespace symfuse::python
