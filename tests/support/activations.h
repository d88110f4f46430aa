#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include <symfuse/moe.h>

namespace symfuse::test {

inline constexpr Activation kActivations[] = {Activation::kSilu, Activation::kGelu,   Activation::kGeluTanh,
                                              Activation::kRelu, Activation::kGptOss, Activation::kReluSquared};

/// The plain definition.
inline double activation(Activation kind, double gate, double up, double limit, double alpha) {
  const double g = std::min(gate, limit);
  const double u = std::clamp(up, -limit, limit);
  const auto g_times_sigmoid = [&](double x) { return g / (1 + std::exp(-x)); };
  switch (kind) {
    case Activation::kSilu:
      return g_times_sigmoid(g) * u;
    case Activation::kGelu:
      return g * std::erfc(-g / std::numbers::sqrt2) / 2 * u;
    case Activation::kGeluTanh:  // 1 + tanh(y) is twice the sigmoid of 2 y, which does not cancel.
      return g_times_sigmoid(2 * std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g)) * u;
    case Activation::kRelu:
      return std::max(g, 0.0) * u;
    case Activation::kGptOss:
      return g_times_sigmoid(alpha * g) * (u + 1);
    default:
      return std::pow(std::max(u, 0.0), 2);
  }
}

}  // namespace symfuse::test
