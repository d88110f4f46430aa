#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/transport/board.h"

namespace symfuse::detail {

/// Finds out who is behind a wait that has timed out. An awaited PE may only be waiting for another, on any team or
/// host, so the chain is followed to the PEs that are silent: those that wait for nobody, and those that have stopped
/// in the middle of a wait.
class Inquiry {
 public:
  /// How long a waiting PE has to show that it still runs.
  static constexpr Seconds kTimeToAnswer{0.5};

  struct Findings {
    std::vector<int> silent;   ///< The nearest first.
    std::vector<int> held_up;  ///< The waiting PEs on the way to them.
    bool is_final = true;      ///< No PE is counted as silent whose answer might yet come.

    /// "PE 2, which holds up PE 1".
    std::string describe() const;
    std::optional<int> first() const;
  };

  /// What PEs show after this counts as their answer.
  explicit Inquiry(const Board& board);

  Findings follow(const PeSet& awaited) const;

 private:
  const Board& board_;
  std::vector<std::uint64_t> beats_;  ///< By PE.
};

}  // namespace symfuse::detail
