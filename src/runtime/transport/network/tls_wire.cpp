// A `Wire` on TLS connections. Messages travel in order on the first lane, which the wire's caller drives:
//
//     [the lengths of header and data] [header] [data]
//
// Long data is cut into stripes. The first follows its header, and the others take the further lanes, whose threads
// encrypt and decrypt them at the same time. Both sides derive the stripes from the length, so those need no headers.
// A stripe waits in its socket until the receiver knows its place.

#include "runtime/transport/network/tls_wire.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>

#include "base/errors.h"
#include "runtime/transport/network/lane_thread.h"

namespace symfuse::detail {
namespace {

using Way = Lane::Piece::Way;

constexpr std::size_t kLongestHeader = 256;

/// Longer data is fetched, and so goes from OpenSSL's record straight to its place.
constexpr std::size_t kLongestShortData = 2 * kKiB;

/// The cipher and the kernel take about as long for this as a thread takes to wake.
constexpr int64_t kShortestStripe = 64 * kKiB;

struct Lengths {
  std::uint32_t header;
  std::uint32_t data;
};

template <class T>
std::byte* bytes_of_object(T& object) {
  return reinterpret_cast<std::byte*>(&object);
}

class TlsWire final : public Wire, Lane::Reports {
 public:
  TlsWire(const TlsOptions& options, Listener& listener)
      : listener_(listener), mesh_(options), sources_(options.pes), first_lane_(options.pes, *this) {
    for (int lane = 1; lane < options.lanes; ++lane)
      first_lane_.also_wake_for(further_lanes_.emplace_back(options.pes).events());
  }

  std::vector<std::byte> address() const override {
    Endpoint own = mesh_.value().endpoint();
    return {bytes_of_object(own), bytes_of_object(own) + sizeof own};
  }

  void connect(int pe, Bytes address) override {
    Endpoint theirs;
    require(address.size() == sizeof theirs, "PE {} has an address of {} bytes", pe, address.size());
    std::ranges::copy(address, bytes_of_object(theirs));
    mesh_.value().connect(pe, theirs);
  }

  std::optional<int> finish_connecting(const Deadline& deadline) override {
    if (!mesh_) return std::nullopt;
    if (const std::optional<int> missing = mesh_->finish(deadline)) return missing;
    for (auto& [pe, lane, stream] : mesh_->ready()) {
      if (lane > 0) {
        further_lanes_[lane - 1].adopt(pe, std::move(stream));
        continue;
      }
      first_lane_.adopt(pe, std::move(stream));
      sources_[pe] = std::make_unique<Source>(*this, pe);
      sources_[pe]->await_message();
    }
    mesh_.reset();  // With it goes the listener.
    for (LaneThread& lane : further_lanes_) lane.start();
    return std::nullopt;
  }

  Outcome send(int pe, Bytes header, Bytes data, Watch& watch) noexcept override {
    Transfer& transfer = begin(watch);
    transfer.lengths = {static_cast<std::uint32_t>(header.size()), static_cast<std::uint32_t>(data.size())};
    first_lane_.add(pe, {Way::kOut, bytes_of_object(transfer.lengths), sizeof(Lengths), nullptr});
    first_lane_.add(pe, {Way::kOut, const_cast<std::byte*>(header.data()), header.size(), nullptr});
    transfer.stripes = add_stripes(pe, {Way::kOut, const_cast<std::byte*>(data.data()), data.size(), &transfer});
    return Outcome::kUnderWay;
  }

  Outcome fetch(void* claim, std::span<std::byte> dest, Watch& watch) noexcept override {
    Transfer& transfer = begin(watch);
    transfer.stripes = static_cast<Source*>(claim)->take_data(dest.data(), &transfer);
    return Outcome::kUnderWay;
  }

  void discard(void* claim) noexcept override { static_cast<Source*>(claim)->take_data(nullptr, nullptr); }

  bool flush() noexcept override { return first_lane_.work(); }

  bool progress() noexcept override {
    bool has_worked = false;
    for (LaneThread& lane : further_lanes_) has_worked |= lane.pass_on(*this);
    return first_lane_.poll() || has_worked;
  }

  bool has_work() const noexcept override { return first_lane_.has_work(); }
  int arm() noexcept override { return has_work() ? -1 : first_lane_.events(); }

 private:
  /// A send or a fetch, until all its stripes have ended.
  struct Transfer final : Watch {
    explicit Transfer(TlsWire& owner) : wire(owner) {}

    void on_ended(bool done) noexcept override {
      is_whole &= done;
      if (--stripes > 0) return;
      wire.spare_transfers_.push_back(this);
      watch->on_ended(is_whole);
    }

    TlsWire& wire;
    Watch* watch = nullptr;
    int stripes = 0;
    bool is_whole = true;
    Lengths lengths{};
  };

  /// Reads one peer's messages. While the data of one has no place yet, it is that message's claim, and reads no more.
  class Source final : public Watch {
   public:
    Source(TlsWire& wire, int pe) : wire_(wire), pe_(pe) {}

    void await_message() {
      has_lengths_ = false;
      wire_.first_lane_.add(pe_, {Way::kIn, bytes_of_object(lengths_), sizeof lengths_, this});
    }

    int take_data(std::byte* dest, Watch* watch) {
      const int stripes = wire_.add_stripes(pe_, {Way::kIn, dest, lengths_.data, watch});
      await_message();
      return stripes;
    }

    void on_ended(bool done) noexcept override {
      if (!done) return;
      const bool is_short = lengths_.data <= kLongestShortData;
      if (!std::exchange(has_lengths_, true)) {
        if (lengths_.header == 0 || lengths_.header > kLongestHeader) return wire_.on_closed(pe_, true);
        return wire_.first_lane_.add(pe_,
                                     {Way::kIn, body_.data(), lengths_.header + (is_short ? lengths_.data : 0), this});
      }
      const Bytes header(body_.data(), lengths_.header);
      if (!is_short) return wire_.listener_.on_message(header, {nullptr, lengths_.data, this});
      wire_.listener_.on_message(header, {&body_[header.size()], lengths_.data});
      await_message();
    }

   private:
    TlsWire& wire_;
    const int pe_;
    bool has_lengths_ = false;
    Lengths lengths_{};
    std::array<std::byte, kLongestHeader + kLongestShortData> body_{};
  };

  Transfer& begin(Watch& watch) {
    if (spare_transfers_.empty()) spare_transfers_.push_back(&transfers_.emplace_back(*this));
    Transfer& transfer = *spare_transfers_.back();
    spare_transfers_.pop_back();
    transfer.watch = &watch;
    transfer.is_whole = true;
    return transfer;
  }

  /// Returns how many. Each ends with a call of the piece's watch.
  int add_stripes(int pe, const Lane::Piece& whole) {
    const auto bytes = static_cast<int64_t>(whole.bytes);
    const int64_t stripes = std::clamp<int64_t>(bytes / kShortestStripe, 1, 1 + std::ssize(further_lanes_));
    for (int64_t index = 0; index < stripes; ++index) {
      const Range part = aligned_part(bytes, stripes, index, TlsStream::kRecordBytes);
      const Lane::Piece stripe{whole.way, whole.data != nullptr ? whole.data + part.first : nullptr,
                               static_cast<std::size_t>(part.count), whole.watch};
      index == 0 ? first_lane_.add(pe, stripe) : further_lanes_[index - 1].add(pe, stripe);
    }
    return static_cast<int>(stripes);
  }

  void on_ended(Watch& watch, bool done) noexcept override { watch.on_ended(done); }

  /// A peer's lanes end together.
  void on_closed(int pe, bool is_tampered) noexcept override {
    first_lane_.close(pe);
    for (LaneThread& lane : further_lanes_) lane.close(pe);
    if (is_tampered) listener_.on_tampered(pe);
    listener_.on_broken(pe);
  }

  Listener& listener_;
  std::optional<TlsMesh> mesh_;  ///< Until all peers are connected.
  std::deque<Transfer> transfers_;
  std::vector<Transfer*> spare_transfers_;
  std::vector<std::unique_ptr<Source>> sources_;  ///< By PE.
  Lane first_lane_;
  std::deque<LaneThread> further_lanes_;
};

}  // namespace

std::unique_ptr<Wire> open_tls_wire(const TlsOptions& options, Wire::Listener& listener) {
  return std::make_unique<TlsWire>(options, listener);
}

}  // namespace symfuse::detail
