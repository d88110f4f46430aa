#include "runtime/transport/board.h"

#include "base/errors.h"

namespace symfuse::detail {

Error peer_lost(std::string_view call, int pe, Presence absence) {
  const char* const what = absence == Presence::kDied          ? "died"
                           : absence == Presence::kUnreachable ? "died, or the link to it broke"
                           : absence == Presence::kUnwound     ? "left the job because of an exception"
                                                               : "left the job";
  return {ErrorCode::kPeerLost, fmt::format("{}: PE {} {}", call, pe, what), pe};
}

Board::Board(Bootstrap& peers, const Hosts& hosts, Mapper& mapper)
    : hosts_(hosts), pe_(hosts.pe()), pages_(hosts.pes()), heard_(hosts.pes()), heard_waits_(hosts.pes()) {
  const std::vector<int> neighbours = hosts.neighbours();
  memory_ = share_memory(peers, neighbours, sizeof(Page), "the job's control pages", mapper);
  for (int64_t i = 0; i < std::ssize(neighbours); ++i)
    pages_[neighbours[i]] = reinterpret_cast<Page*>(memory_.slice(i));
  first_to_fail_ = &pages_[neighbours.front()]->first_to_fail;
  sleepers_.emplace(pages_[pe_]->waits);
}

Presence Board::presence(int pe) const {
  if (pages_[pe] == nullptr) return heard_[pe].load();
  const bool ended = hosts_.has_ended(pe);
  if (const Presence goodbye = pages_[pe]->goodbye.load(); goodbye != Presence::kPresent) return goodbye;
  return ended ? Presence::kDied : Presence::kPresent;
}

void Board::leave(Presence how) {
  pages_[pe_]->goodbye.store(how);
  ring_all();
}

void Board::note_absence(int pe, Presence how) {
  Presence present = Presence::kPresent;
  heard_[pe].compare_exchange_strong(present, how);
  doorbell(pe_).ring();
}

Error Board::fail(const Error& error) {
  const std::lock_guard lock(failing_);
  if (!failed()) {
    pages_[pe_]->error = ErrorRecord(error);
    int none = 0;
    first_to_fail_->compare_exchange_strong(none, pe_ + 1);
    ring_all();
  }
  return failure();
}

Error Board::failure() const { return pages_[first_to_fail_->load() - 1]->error.to_error(); }

void Board::ring_all() const {
  for (Page* page : pages_) {
    if (page != nullptr) page->doorbell.ring();
  }
}

}  // namespace symfuse::detail
