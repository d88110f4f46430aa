#pragma once

#include <algorithm>

#include "base/arithmetic.h"

namespace symfuse::detail {

/// Over a network, nothing hides a pipeline's first transfer or its last. With this many rounds they cost an eighth.
inline constexpr int64_t kRoundsToOverlap = 8;

/// Rounds that take turns in a few buffers. In each round a PE *sends*, which fills a buffer that its peers read, and
/// later waits for theirs and *consumes* them. Nobody says that a buffer is free again: that follows from the waits.
///
/// When a PE sends round r + lag, it has finished its waits of round r - 1.
///
/// - If those were only for the peers' sends, the peers may still be consuming round r - 1 - lag, since they sent
///   first. So 2 (lag + 1) rounds are alive.
/// - If it also waited for *answers*, which the peers make from what it sent, they are done with r - 1. So lag + 1
///   are. Answers need no more buffers than that, as each follows the send of its round.
struct Pipeline {
  /// How many rounds each stage runs behind the one before. With 1, data travels while the PE computes.
  int64_t lag = 0;
  bool answered = false;

  constexpr int64_t buffers() const { return (lag + 1) * (answered ? 1 : 2); }
  constexpr int64_t buffers_for(int64_t rounds) const { return std::min(rounds, buffers()); }
  constexpr int64_t buffer_of(int64_t round) const { return round % buffers(); }

  /// Calls each stage with each round.
  template <class... Stages>
  void run(int64_t rounds, const Stages&... stages) const {
    for (int64_t step = 0; step < rounds + lag * int64_t{sizeof...(stages) - 1}; ++step) {
      int64_t round = step;
      ((round >= 0 && round < rounds ? stages(round) : void(), round -= lag), ...);
    }
  }
};

}  // namespace symfuse::detail
