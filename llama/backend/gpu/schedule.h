#pragma once

// Who multiplies which experts of a long batch, and when. The GPU gets the busiest, since an expert takes as long to
// unpack and to send for one token as for a thousand. They travel in *loads*, through two buffers. While the link
// empties those, the PEs multiply a *round* of the other experts:
//
//     PEs       unpack 0, 1   round 0 ..........   unpack 2, 3   round 1 ...................   add the sums
//     to GPU           load 0 ......  load 1 ......  load 2 ......  load 3 ......
//     GPU                             multiply 0     multiply 1     multiply 2     3
//     from GPU  tokens .....                                                          sums .....

#include <deque>

#include "backend/gpu/routes.h"

namespace symfuse::llama {

inline constexpr std::size_t kBuffersForLoads = 2;

struct Schedule {
  std::vector<Experts> loads;
  std::vector<Experts> rounds;  ///< One after each pair of loads. Some may be empty.
  double seconds = 0;           ///< That it should take, if it was made from rates.
};

/// What a block's times grow with.
struct Sizes {
  explicit Sizes(const MoeBlock& block);

  /// Of multiplying: the experts' bytes, for each of their rows.
  double work(Experts experts) const;

  int64_t expert_bytes = 0;
  int64_t row_bytes;
  int64_t tokens;
};

/// The seconds that a unit takes. It is the best of the last few samples, since first calls are slow.
class Rate {
 public:
  void note(double seconds, double units);
  double seconds_for(double units) const;

 private:
  std::deque<double> samples_;
};

struct Rates {
  Rate pes;     ///< For work.
  Rate gpu;     ///< For work.
  Rate unpack;  ///< The others are for bytes.
  Rate link;
  Rate gather;  ///< Of collecting a round's rows, and adding its results.
};

/// Gives the GPU the busiest experts that have this `share` of all rows. It depends on nothing but its arguments.
Schedule schedule_for_share(Experts experts, const Sizes& sizes, double share);

/// It has no loads unless sharing promises `least_gain` times the speed of the PEs alone.
Schedule fastest_schedule(Experts experts, const Sizes& sizes, const Rates& rates, bool gpu_has_tokens,
                          double least_gain);

}  // namespace symfuse::llama
