#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <symfuse/symfuse.h>

namespace bench {

using std::int64_t;

/// Memory on huge pages, as the library's weights are, so that peers and ceilings get the same. Copies share it.
class Buffer {
 public:
  explicit Buffer(int64_t bytes);

  /// Normal values with this deviation; int8 is uniform over its whole range.
  static Buffer random(symfuse::DType type, int64_t count, std::uint64_t seed, float deviation = 1);

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(data_.get());
  }

 private:
  std::shared_ptr<void> data_;
};

/// Asks for huge pages under memory that has not been written yet.
void advise_huge_pages(void* data, std::size_t bytes);

/// Gives OpenMP, which the peers use, this PE's threads, and places them on its cores as the library places its own.
void configure_openmp(const symfuse::Team& world);

struct Contender {
  std::string name;
  /// One timed sample. Returns the work that it did, in a unit that all contenders of the case share.
  std::function<double()> run;
};

/// A sample of `calls` calls, whose work is their number.
inline Contender repeated(const std::string& name, int calls, const std::function<void()>& call) {
  return {name, [=] {
            for (int i = 0; i < calls; ++i) call();
            return calls;
          }};
}

/// Ways to do one thing. A comparison is with the fastest of them.
using Peers = std::vector<Contender>;

struct Case {
  std::string name;
  std::string unit;  ///< Of work per second. "us" shows the time for one unit of work instead.
  Contender ours;
  std::vector<Peers> comparisons;
  /// For PEs that share memory and pass much through it: the rounds with near and with distant cores are shown apart.
  bool by_distance = false;
};

/// One value for each round.
using Samples = std::vector<double>;

double quantile(Samples values, double fraction);

/// The variable BENCH_ROUNDS, or 21.
int rounds();

/// Calls `sample` for each contender in each round, in an order that reverses from one round to the next. One more
/// round comes first as a warm-up, and is dropped.
std::vector<Samples> take_turns(std::size_t contenders, int rounds, const std::function<double(std::size_t)>& sample);

/// Our rates and a peer's, in the same rounds.
struct Comparison {
  std::string name;
  std::string unit;  ///< As in `Case`.
  int pes;
  int threads;
  std::string isa;
  Samples ours;
  std::string peer;
  Samples theirs;
  Samples round_trips{};  ///< Of a cache line between the cores, in seconds, if that was measured.

  /// As a line of JSON for run.py.
  void print() const;
};

/// Runs the contenders in turn, round after round, on all PEs at once. A sample takes as long as its slowest PE. PE 0
/// prints a line of JSON for each comparison, with the median over rounds of the ratio of rates.
void measure(const symfuse::Team& world, const Case& contest);

/// Runs `body`, turning an exception into a message and an exit status.
int guarded(const std::function<void()>& body);

/// Whether the command line, which lists groups of cases or nothing for all, asks for `group`.
bool wanted(int argc, char** argv, const std::string& group);

}  // namespace bench
