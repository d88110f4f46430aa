#include "sweep.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <chrono>
#include <stdexcept>

#include "distance.h"

namespace bench {
namespace {

using symfuse::Team;
using Floats = std::span<float>;
using Call = std::function<void()>;

constexpr int64_t kLongest = int64_t{64} << 20;
constexpr double kSampleSeconds = 0.002;

constexpr std::array kNames = {"all_reduce", "reduce_scatter", "reduce", "all_gather",
                               "all_to_all", "broadcast",      "barrier"};

/// One collective at one size. `written` and `read` are what a program on this PE touches around it.
struct Collective {
  Floats written;
  Floats read;
  Call ours;
  Call theirs;
};

void call_symfuse(const Team& world, Operation operation, const Operands& operands) {
  const std::span in(operands.in, operands.count);
  const Floats out(operands.out, operands.count);
  switch (operation) {
    case Operation::kAllReduce:
      return world.all_reduce(out, in);
    case Operation::kReduceScatter:
      return world.reduce_scatter(out.first(operands.part), in);
    case Operation::kReduce:
      return world.reduce(out, in, 0);
    case Operation::kAllGather:
      return world.all_gather(Floats(out.data(), in.size() * world.size()), in);
    case Operation::kAllToAll:
      return world.all_to_all(out, in);
    case Operation::kBroadcast:
      return world.broadcast(out, 0);
    case Operation::kBarrier:
      return world.barrier();
  }
}

Collective prepare(const Team& world, const Library& peer, Operation operation, Floats in, float* out) {
  const auto count = static_cast<int>(in.size());
  Operands operands{in.data(), out, count, count / world.size()};
  Floats written = in;
  Floats read(out, count);
  if (operation == Operation::kReduceScatter) read = read.first(operands.part);
  if (operation == Operation::kAllGather) read = {out, in.size() * world.size()};
  if (operation == Operation::kReduce && world.pe() != 0) read = {};
  if (operation == Operation::kBroadcast) (world.pe() == 0 ? read : written) = {};
  if (operation == Operation::kBroadcast && world.pe() == 0) operands.out = in.data();
  return {written, read, [=, &world] { call_symfuse(world, operation, operands); },
          [=, &peer] { peer.call(operation, operands); }};
}

std::string name_of_size(int64_t bytes) {
  if (bytes % (1 << 20) == 0) return std::to_string(bytes >> 20) + " MiB";
  return bytes % 1024 == 0 ? std::to_string(bytes >> 10) + " KiB" : std::to_string(bytes) + " B";
}

/// Small whole numbers, whose sums are exact in any order.
void write(Floats input, int version) {
  const auto count = static_cast<int>(input.size());
  for (int i = 0; i < count; ++i) input[i] = static_cast<float>((i + version) & 0xffff);
}

/// Reads a word of each cache line.
void read(Floats output) {
  const volatile float* const words = output.data();
  for (std::size_t i = 0; i < output.size(); i += 16) words[i];
}

class Contest {
 public:
  Contest(const Team& world, const std::string& name, const std::string& peer, Collective collective, bool rewrites)
      : world_(world),
        collective_(std::move(collective)),
        rewrites_(rewrites),
        result_{name, "us", world.size(), world.threads(), std::string(world.isa()), {}, peer, {}} {
    require_equal_results();
    while (seconds(collective_.ours) + seconds(collective_.theirs) < 2 * kSampleSeconds) calls_ *= 2;
  }

  /// With a `line` to measure their distance, it counts only if the cores stay as far apart as they were.
  void play_round(int round, const symfuse::Symmetric<int>* line) {
    const double before = line != nullptr ? seek_rarer_distance(world_, *line, result_.round_trips, 4) : 0;
    const double overhead = rewrites_ ? seconds([] {}) : 0;
    const auto rate = [&](const Call& call) { return calls_ / std::max(seconds(call) - overhead, 1e-9); };
    const double first = rate(round % 2 == 0 ? collective_.ours : collective_.theirs);
    const double second = rate(round % 2 == 0 ? collective_.theirs : collective_.ours);
    if (line != nullptr && are_distant(round_trip(world_, *line)) != are_distant(before)) return;
    result_.ours.push_back(round % 2 == 0 ? first : second);
    result_.theirs.push_back(round % 2 == 0 ? second : first);
    if (line != nullptr) result_.round_trips.push_back(before);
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
        throw std::runtime_error(result_.name + ": the result differs from that of " + result_.peer);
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

void sweep_collectives(const Team& world, const Library& peer, const std::string& route, std::span<char* const> words) {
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
  const auto add = [&](Operation operation, int64_t bytes, bool rewrites, const std::string& details) {
    const std::string name = kNames[static_cast<int>(operation)];
    const Collective collective =
        prepare(world, peer, operation, Floats(input.data<float>(), bytes / sizeof(float)), output.data<float>());
    if (is_wanted(name)) contests.emplace_back(world, name + route + details, peer.name, collective, rewrites);
  };
  add(Operation::kBarrier, 0, false, "");
  for (int operation = 0; operation < static_cast<int>(Operation::kBarrier); ++operation) {
    for (const bool rewrites : {true, false}) {
      for (const int64_t bytes : sizes)
        add(static_cast<Operation>(operation), bytes, rewrites,
            (rewrites ? ", rewritten, " : ", unchanged, ") + name_of_size(bytes));
    }
  }

  const auto line = world.alloc<int>(32);
  const bool is_mapped = world.peer_pointer(line, (world.pe() + 1) % world.size()) != nullptr;
  // Each round visits every case, so that each meets both distances.
  for (int round = 0; round < (is_mapped ? 2 : 1) * rounds(); ++round) {
    for (Contest& contest : contests) contest.play_round(round, is_mapped ? &line : nullptr);
  }
  for (const Contest& contest : contests) {
    if (world.pe() == 0) contest.print();
  }
}

}  // namespace bench
