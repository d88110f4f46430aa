#include "kernels/cpu/attention/states.h"

#include <algorithm>
#include <limits>

#include "base/float_bits.h"

namespace symfuse::detail {
namespace {

/// What takes `total` to a higher top. Far above the subnormals, which some CPUs are slow to multiply, it becomes 0.
float factor_to(float top, Total total) {
  const float exponent = total.top - top;
  return total.sum != 0 && exponent >= -80 ? bits_as<float>((static_cast<int32_t>(exponent) + 127) << 23) : 0;
}

}  // namespace

void States::clear(int64_t rows) const {
  for (int64_t row = 0; row < rows; ++row) total(row) = {std::numeric_limits<float>::lowest(), 0};
}

void States::add_total(int64_t row, Total part, Blend& blend) const {
  Total& own = total(row);
  const float top = std::max(own.top, part.top);
  blend.keep = factor_to(top, own);
  blend.add = factor_to(top, part);
  own = {top, own.sum * blend.keep + part.sum * blend.add};
}

void States::merge(const AttentionKernels& kernels, const States& later, int64_t rows) const {
  std::array<Blend, 32> blends;
  for (int64_t first = 0; first < rows; first += std::ssize(blends)) {
    const int64_t count = std::min<int64_t>(std::ssize(blends), rows - first);
    for (int64_t i = 0; i < count; ++i) {
      blends[i].step = 1;
      add_total(first + i, later.total(first + i), blends[i]);
    }
    kernels.blend_floats({values(first), stride_, later.values(first), later.stride_, blends.data(), count, width_});
  }
}

void StateTree::advance_to(int64_t stripe) {
  for (; pending_ > 1; --pending_) {
    const Subtree& earlier = subtrees_[pending_ - 2];
    if (!joins_earlier(earlier.stripe, newest_stripe(), stripe)) break;
    earlier.states.merge(kernels_, newest(), rows_);
  }
}

}  // namespace symfuse::detail
