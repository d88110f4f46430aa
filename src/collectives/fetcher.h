#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "collectives/flow.h"
#include "runtime/collective.h"

namespace symfuse::detail {

/// Carries out a flow on a mapped team in one copy: the kernel reads each piece from its owner's ordinary memory.
///
/// That leaves the input's lines in the reader's cache, and their owner's next stores to them cost more than a
/// `Stager`'s second copy would (base/handover.h). So it serves inputs that are passed again without being written,
/// such as the shards of a model's weights.
///
/// It belongs to a team. The system may deny the read, as Yama does, and then the team stops asking.
class Fetcher {
 public:
  /// Where the input of each rank lies, in its own process.
  using Inputs = std::span<const std::byte* const>;

  /// Whether `input` seems to hold what it held when it was last shown here. It looks at a few words only, since either
  /// answer gives the right result.
  bool is_unchanged(std::span<const std::byte> input);

  /// Whether the flow's pieces repay the system calls, and these may be made. The same on all PEs.
  bool suits(const Flow& flow) const;

  // Collective, as in `Gatherer`. If a read is denied they return false on all PEs, with the output half written.
  bool copy(Collective& call, const Flow& flow, Inputs inputs, std::span<std::byte> out, PlaceOf place);
  /// For two PEs: the other's term lands in `out`. More terms would need a buffer, and so be no faster than staged.
  bool reduce(Collective& call, const Flow& flow, Inputs inputs, std::span<std::byte> out, Consume consume);

 private:
  bool agree(Collective& call, bool has_read);

  std::array<std::uint64_t, 256> fingerprints_{};  ///< By a hash of the address.
  bool denied_ = false;
};

}  // namespace symfuse::detail
