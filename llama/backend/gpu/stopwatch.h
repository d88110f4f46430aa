#pragma once

#include <chrono>

namespace symfuse::llama {

template <class Step>
double seconds_of(const Step& step) {
  const auto start = std::chrono::steady_clock::now();
  step();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace symfuse::llama
