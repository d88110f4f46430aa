#include "runtime/inquiry.h"

#include <algorithm>

#include <fmt/core.h>

namespace symfuse::detail {

Inquiry::Inquiry(const Board& board) : board_(board), beats_(board.pes()) {
  for (int pe = 0; pe < board.pes(); ++pe) beats_[pe] = board.waits_of(pe).beat();
}

Inquiry::Findings Inquiry::follow(const PeSet& awaited) const {
  Findings findings;
  PeSet seen;
  seen.set(board_.pe());
  for (PeSet reached = awaited & ~seen; reached.any();) {
    seen |= reached;
    PeSet next;
    for (int pe = 0; pe < board_.pes(); ++pe) {
      if (!reached[pe]) continue;
      const bool has_answered = board_.waits_of(pe).beat() != beats_[pe];
      const PeSet theirs = board_.waits_of(pe).awaited();
      const bool is_waiting = has_answered && theirs.any();
      (is_waiting ? findings.held_up : findings.silent).push_back(pe);
      if (is_waiting) next |= theirs;
      if (!has_answered && (theirs.any() || !board_.hosts().is_neighbour(pe))) findings.is_final = false;
    }
    reached = next & ~seen;
  }
  std::ranges::sort(findings.held_up);
  return findings;
}

std::optional<int> Inquiry::Findings::first() const {
  const std::vector<int>& pes = silent.empty() ? held_up : silent;
  return pes.empty() ? std::nullopt : std::optional(pes.front());
}

std::string Inquiry::Findings::describe() const {
  if (held_up.empty()) return silent.empty() ? "its own transfers" : name_pes(silent);
  if (silent.empty()) return fmt::format("{}, which waited too: the PEs are in different calls", name_pes(held_up));
  return fmt::format("{}, which held up {}", name_pes(silent), name_pes(held_up));
}

}  // namespace symfuse::detail
