#pragma once

#include <functional>
#include <random>
#include <vector>

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "support/jobs.h"

namespace symfuse::test {

/// Checks `property` on `cases` generated inputs, and shrinks a failure. The seed is fixed unless RC_PARAMS is set.
inline void check_property(int cases, const std::function<void()>& property) {
  rc::detail::TestParams params = rc::detail::configuration().testParams;
  if (std::getenv("RC_PARAMS") == nullptr) {
    params.seed = 1;
    params.maxSuccess = is_over_network() ? cases / 6 : kSlowdown > 1 ? cases / 4 : cases;
  }
  const auto result = rc::detail::checkTestable([&] { property(); }, rc::detail::TestMetadata(), params);
  if (!result.is<rc::detail::SuccessResult>()) {
    std::ostringstream report;
    rc::detail::printResultMessage(result, report);
    ADD_FAILURE() << report.str();
  }
}

/// Inside a property: a number from `least` to `most`, at full range from the first case on.
template <class T = std::int64_t>
T draw(std::type_identity_t<T> least, std::type_identity_t<T> most) {
  return *rc::gen::resize(100, rc::gen::inRange<T>(least, most + 1));
}

template <class T>
T draw_from(const std::vector<T>& choices) {
  return choices[draw(0, std::ssize(choices) - 1)];
}

}  // namespace symfuse::test
