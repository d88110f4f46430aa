#pragma once

#include <cstdio>
#include <exception>

namespace symfuse::llama {

/// Runs `step`, and returns whether it succeeded. No exception may cross into ggml, so one becomes a line on standard
/// error. That is not ggml's log, which most of llama.cpp's programs hide.
template <class Step>
bool succeeds(Step step) noexcept {
  try {
    step();
    return true;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "symfuse: %s\n", error.what());
    return false;
  }
}

}  // namespace symfuse::llama
