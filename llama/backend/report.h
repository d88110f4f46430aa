#pragma once

#include <cstdio>
#include <exception>
#include <string>

namespace symfuse::llama {

inline constexpr const char* kDeviceName = "SYMFUSE";

/// Follows the reason, in a line at start-up.
inline constexpr const char* kCostOfGgmlsAttention =
    "so ggml runs attention and the small steps, on PE 0's cores alone. Long contexts are several times slower that "
    "way, and their bits depend on the batch";

/// Runs `step`, and returns whether it succeeded. No exception may cross into ggml, so one becomes a line on standard
/// error, after `context`. That is not ggml's log, which most of llama.cpp's programs hide.
template <class Step>
bool succeeds(Step step, const std::string& context = {}) noexcept {
  try {
    step();
    return true;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "symfuse: %s%s\n", context.c_str(), error.what());
    return false;
  }
}

}  // namespace symfuse::llama
