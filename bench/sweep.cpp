#include "sweep.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <stdexcept>

#include <mpi.h>

#include "distance.h"

namespace bench {
namespace {

using symfuse::Team;
using Floats = std::span<float>;
using Call = std::function<void()>;

constexpr int64_t kLongest = int64_t{64} << 20;
constexpr double kSampleSeconds = 0.002;

/// One collective at one size. `written` and `read` are what a program on this PE touches around it.
struct Collective {
  std::string name;
  Floats written;
  Floats read;
  Call ours;
  Call theirs;
};

std::vector<Collective> collectives_of(const Team& world, Floats in, float* result) {
  const auto count = static_cast<int>(in.size());
  const int part = count / world.size();
  const std::vector<int> parts(world.size(), part);  // The variant for equal parts is slower.
  const Floats out(result, count);
  const Floats all(result, in.size() * world.size());
  const Floats mine = out.first(part);
  const bool is_root = world.pe() == 0;
  const Floats data = is_root ? in : out;
  MPI_Comm comm = MPI_COMM_WORLD;
  return {{"all_reduce", in, out, [=, &world] { world.all_reduce(out, in); },
           [=] { MPI_Allreduce(in.data(), result, count, MPI_FLOAT, MPI_SUM, comm); }},
          {"reduce_scatter", in, mine, [=, &world] { world.reduce_scatter(mine, in); },
           [=] { MPI_Reduce_scatter(in.data(), result, parts.data(), MPI_FLOAT, MPI_SUM, comm); }},
          {"reduce", in, is_root ? out : Floats{}, [=, &world] { world.reduce(out, in, 0); },
           [=] { MPI_Reduce(in.data(), result, count, MPI_FLOAT, MPI_SUM, 0, comm); }},
          {"all_gather", in, all, [=, &world] { world.all_gather(all, in); },
           [=] { MPI_Allgather(in.data(), count, MPI_FLOAT, result, count, MPI_FLOAT, comm); }},
          {"all_to_all", in, out, [=, &world] { world.all_to_all(out, in); },
           [=] { MPI_Alltoall(in.data(), part, MPI_FLOAT, result, part, MPI_FLOAT, comm); }},
          {"broadcast", is_root ? in : Floats{}, is_root ? Floats{} : out, [=, &world] { world.broadcast(data, 0); },
           [=] { MPI_Bcast(data.data(), count, MPI_FLOAT, 0, comm); }}};
}

std::string name_of_size(int64_t bytes) {
  if (bytes % (1 << 20) == 0) return std::to_string(bytes >> 20) + " MiB";
  return bytes % 1024 == 0 ? std::to_string(bytes >> 10) + " KiB" : std::to_string(bytes) + " B";
}

/// Small whole numbers, whose sums are exact in any order.
void write(Floats input, int version) {
  for (int i = 0; i < static_cast<int>(input.size()); ++i) input[i] = static_cast<float>((i + version) & 0xffff);
}

/// Reads a word of each cache line.
void read(Floats output) {
  const volatile float* const words = output.data();
  for (std::size_t i = 0; i < output.size(); i += 16) words[i];
}

class Contest {
 public:
  Contest(const Team& world, const std::string& name, Collective collective, bool rewrites)
      : world_(world),
        collective_(std::move(collective)),
        rewrites_(rewrites),
        result_{name, "us", world.size(), world.threads(), std::string(world.isa()), {}, "Open MPI", {}} {
    require_equal_results();
    while (seconds(collective_.ours) + seconds(collective_.theirs) < 2 * kSampleSeconds) calls_ *= 2;
  }

  /// It counts only if the cores stay as far apart as they were.
  void play_round(int round, const std::function<double()>& distance) {
    const double before = distance();
    const double overhead = rewrites_ ? seconds([] {}) : 0;
    const auto rate = [&](const Call& call) { return calls_ / std::max(seconds(call) - overhead, 1e-9); };
    const double first = rate(round % 2 == 0 ? collective_.ours : collective_.theirs);
    const double second = rate(round % 2 == 0 ? collective_.theirs : collective_.ours);
    if (are_distant(distance()) != are_distant(before)) return;
    result_.ours.push_back(round % 2 == 0 ? first : second);
    result_.theirs.push_back(round % 2 == 0 ? second : first);
    if (before > 0) result_.round_trips.push_back(before);
  }

  void print() const { result_.round_trips.empty() ? result_.print() : print_by_distance(result_); }

 private:
  /// Of a sample, on the slowest PE. Untimed calls come first, to leave the caches as the contender itself does.
  double seconds(const Call& call) {
    const auto repeat = [&](int calls) {
      for (int i = 0; i < calls; ++i) {
        if (rewrites_) write(collective_.written, ++version_);
        call();
        if (rewrites_) read(collective_.read);
      }
    };
    repeat(1 + calls_ / 4);
    world_.barrier();
    const auto start = std::chrono::steady_clock::now();
    repeat(calls_);
    double seconds = symfuse::Seconds(std::chrono::steady_clock::now() - start).count();
    world_.all_reduce({&seconds, {1}}, {&seconds, {1}}, {symfuse::ReduceOp::kMax});
    return seconds;
  }

  void require_equal_results() const {
    write(collective_.written, world_.pe());
    collective_.theirs();
    const std::vector<float> expected(collective_.read.begin(), collective_.read.end());
    for (int call = 0; call < 3; ++call) {  // An input that has been seen before may take another way.
      std::ranges::fill(collective_.read, -1);
      collective_.ours();
      if (!std::ranges::equal(collective_.read, expected))
        throw std::runtime_error(result_.name + ": the result is not Open MPI's");
    }
  }

  const Team& world_;
  Collective collective_;
  bool rewrites_;
  Comparison result_;
  int calls_ = 1;
  int version_ = 0;
};

}  // namespace

void sweep_collectives(const Team& world, const std::string& route, std::span<char* const> words) {
  std::vector<std::string> names;
  std::vector<int64_t> sizes;
  for (const std::string word : words)
    std::isdigit(word[0]) != 0 ? sizes.push_back(std::stoll(word)) : names.push_back(word);
  const auto is_wanted = [&](const std::string& name) { return names.empty() || std::ranges::count(names, name) > 0; };
  if (sizes.empty()) {
    sizes = {8};
    for (int64_t bytes = 64; bytes <= kLongest; bytes *= 4) sizes.push_back(bytes);
  }

  const int64_t longest = std::ranges::max(sizes);
  const Buffer input(longest);
  const Buffer output(longest * world.size());
  std::vector<Contest> contests;
  if (is_wanted("barrier")) {
    const Collective barrier{"", {}, {}, [&] { world.barrier(); }, [] { MPI_Barrier(MPI_COMM_WORLD); }};
    contests.emplace_back(world, "barrier" + route, barrier, false);
  }
  for (const bool rewrites : {true, false}) {
    for (const int64_t bytes : sizes) {
      const Floats in(input.data<float>(), bytes / sizeof(float));
      for (const Collective& collective : collectives_of(world, in, output.data<float>())) {
        const std::string name =
            collective.name + route + (rewrites ? ", rewritten, " : ", unchanged, ") + name_of_size(bytes);
        if (is_wanted(collective.name)) contests.emplace_back(world, name, collective, rewrites);
      }
    }
  }

  const auto line = world.alloc<int>(32);
  const bool is_mapped = world.peer_pointer(line, (world.pe() + 1) % world.size()) != nullptr;
  const auto distance = [&] { return is_mapped ? round_trip(world, line) : 0; };
  // Each round visits every case, so that each meets both distances.
  for (int round = 0; round < (is_mapped ? 2 : 1) * rounds(); ++round) {
    for (Contest& contest : contests) {
      let_cores_move();
      contest.play_round(round, distance);
    }
  }
  for (const Contest& contest : contests) {
    if (world.pe() == 0) contest.print();
  }
}

}  // namespace bench
