#pragma once

#include "runtime/collective.h"
#include "runtime/pipeline.h"

namespace symfuse::detail {

/// Calls `round(items, buffer)` for as few runs of `count` items as the workspace allows, if each takes `bytes` of it.
/// In every round, each PE must wait for a signal from every other.
inline void run_in_rounds(Collective& call, int64_t count, int64_t bytes,
                          FunctionRef<void(Range items, Address buffer)> round) {
  const Pipeline pipeline;
  const int64_t room = call.workspace_room(bytes * pipeline.buffers_for(count));
  const int64_t rounds = count <= room / bytes ? 1 : ceil_div(count, room / pipeline.buffers() / bytes);
  const int64_t buffer_bytes = ceil_div(count, rounds) * bytes;
  const Address workspace = call.workspace(buffer_bytes * pipeline.buffers_for(rounds));
  pipeline.run(rounds, [&](int64_t index) {
    round(even_part(count, rounds, index), workspace + pipeline.buffer_of(index) * buffer_bytes);
  });
}

}  // namespace symfuse::detail
