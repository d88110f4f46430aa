#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <unordered_map>
#include <vector>

#include "runtime/transport/network/outbox.h"

namespace symfuse::detail {

/// The receiving half of a PE's network: it carries out the peers' requests on this PE's memory, in the order that they
/// ask for. A request for memory that has been dropped, or past its end, touches nothing. One thread at a time calls
/// it.
class Inbox final : public Wire::Listener {
 public:
  Inbox(Board& board, Outbox& outbox) : board_(board), outbox_(outbox), sources_(board.pes()) {}

  /// Without a wire, no further request is started.
  void attach(Wire* wire) { wire_ = wire; }

  /// Lets peers reach `size` bytes as the segment `id`, for as long as someone else owns `memory`.
  void expose(std::uint64_t id, const std::shared_ptr<std::byte>& memory, int64_t size);
  void withdraw(std::uint64_t id) { exposed_.at(id).size = 0; }

  void on_message(Wire::Bytes header, const Wire::Payload& payload) noexcept override;
  void on_broken(int pe) noexcept override;
  void on_tampered(int pe) noexcept override;

  /// Notes the end of `pe`, which is no neighbour, although its connection may look alive.
  void on_obituary(int pe);

 private:
  struct Exposed {
    std::weak_ptr<std::byte> memory;
    int64_t size;
  };

  /// A request, until it and all before it are complete.
  struct Request final : Wire::Watch {
    enum class State { kHeld, kArriving, kLanded };  ///< Of its data.

    void on_ended(bool done) noexcept override;

    Inbox* inbox = nullptr;
    State state = State::kHeld;
    MessageHead head;
    Wire::Payload payload;
    std::vector<std::byte> copy;
    std::shared_ptr<std::byte> dest;
  };

  struct Source {
    std::uint64_t complete = 0;  ///< All requests with lower numbers are.
    std::list<Request> open;     ///< By number.
    bool advancing = false;
  };

  std::shared_ptr<std::byte> find(Place place, int64_t bytes) const;
  void on_notice(const MessageHead& head, const Wire::Payload& payload);
  void on_request(const MessageHead& head, const Wire::Payload& payload);
  void advance(Source& source);
  void start(Request& request);
  void finish(const MessageHead& head);

  Board& board_;
  Outbox& outbox_;
  Wire* wire_ = nullptr;
  std::unordered_map<std::uint64_t, Exposed> exposed_;
  std::vector<Source> sources_;
  std::list<Request> spare_;
};

}  // namespace symfuse::detail
