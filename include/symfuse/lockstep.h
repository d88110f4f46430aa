#pragma once

#include "symfuse/export.h"
#include "symfuse/team.h"

namespace symfuse {

/// For PEs that all run one program on the same data, and so need not compare their arguments. While it lives, these
/// calls of the team skip their opening exchange: `attention`, `KvCache::write` and `KvCache::attend`, and a `Linear`
/// or a `MoeLayer` with `same_tokens`. Their results have the same bits.
///
/// All PEs make one between the same two collective calls, which costs no exchange. In those calls, a bad argument or a
/// lack of memory fails the job, and the caller answers for the arguments being equal.
class SYMFUSE_API Lockstep {
 public:
  explicit Lockstep(Team team);
  Lockstep(const Lockstep&) = delete;
  Lockstep& operator=(const Lockstep&) = delete;
  ~Lockstep();

 private:
  const Team team_;
};

}  // namespace symfuse
