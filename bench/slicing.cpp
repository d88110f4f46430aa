// Two PEs of one thread beside one PE of two threads, on the same two cores.
//
//     bench_slicing [moe] [linear] [attention] [int8] [q4_k] [TOKENS...]
//
// Of a kind that no word names, all the usual cases run. The cores are the first two that the process may use.

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "side.h"

namespace bench {
namespace {

using symfuse::Placement;
using symfuse::Team;

constexpr int64_t kLinearSize = 4096;
constexpr int64_t kLinearBytes = int64_t{512} << 20;

/// What the command line asks for.
struct Cases {
  explicit Cases(std::span<char* const> words) {
    for (const std::string word : words) {
      if (word == "moe" || word == "linear" || word == "attention") {
        operators.push_back(word);
      } else if (const std::optional<Format> format = format_named(word)) {
        formats.push_back(*format);
      } else if (word.find_first_not_of("0123456789") == std::string::npos &&
                 std::strtol(word.c_str(), nullptr, 10) > 0) {
        tokens.push_back(std::stoi(word));
      } else {
        throw std::invalid_argument(word + " is none of: moe, linear, attention, int8, q4_k, a number of tokens");
      }
    }
    if (operators.empty()) operators = {"moe", "linear", "attention"};
    if (formats.empty()) formats = {Format::kInt8, Format::kQ4K};
    if (tokens.empty()) tokens = {1, 32, 512};
  }

  std::vector<std::string> operators;
  std::vector<Format> formats;
  std::vector<int64_t> tokens;
};

/// The sides of a comparison. The first is the one PE.
class Contest {
 public:
  Contest(std::string name, const CorePair& cores, std::string isa)
      : name_(std::move(name)), cores_(cores), isa_(std::move(isa)) {}

  void add(const std::string& name, int pes, const std::function<Sampler(const Team&)>& prepare) {
    names_.push_back(name);
    sides_.emplace_back(cores_, pes, prepare);
  }

  /// The machine's state changes within seconds, so the samples are short, and there are more rounds to make up for it.
  void run(int64_t tokens) const {
    const int calls = tokens == 1 ? 24 : tokens < 128 ? 3 : 1;
    std::vector<std::vector<Sample>> round(sides_.size());
    Samples probes;
    Samples round_trips;
    const std::vector<Samples> rates = take_turns(sides_.size(), (calls > 1 ? 3 : 1) * rounds(), [&](std::size_t side) {
      round[side] = sides_[side].sample(tokens, calls);
      probes.push_back(round_trip(cores_));
      if (probes.size() == sides_.size()) {
        require_same_bits(round, tokens);
        round_trips.push_back(quantile(std::exchange(probes, {}), 0.5));
      }
      return calls / round[side][0].seconds;
    });
    round_trips.erase(round_trips.begin());  // The warm-up's.
    for (std::size_t side = 1; side < sides_.size(); ++side)
      print_by_distance({describe(tokens, side), "us", 2, 1, isa_, rates[side], names_[0], rates[0], round_trips});
  }

 private:
  std::string describe(int64_t tokens, std::size_t side) const {
    return name_ + ", " + std::to_string(tokens) + (tokens == 1 ? " token, " : " tokens, ") + names_[side];
  }

  void require_same_bits(const std::vector<std::vector<Sample>>& round, int64_t tokens) const {
    for (std::size_t side = 1; side < sides_.size(); ++side) {
      for (std::size_t pe = 0; pe < round[side].size(); ++pe) {
        const std::optional<std::size_t> digest = round[side][pe].digest;
        if (digest == round[0][0].digest || (pe > 0 && !digest)) continue;
        throw std::runtime_error(describe(tokens, side) + ": PE " + std::to_string(pe) + " has other bits than one PE");
      }
    }
  }

  std::string name_;
  CorePair cores_;
  std::string isa_;
  std::vector<std::string> names_;
  std::vector<Side> sides_;
};

constexpr const char* kOnePe = "symfuse, 1 PE of 2 threads";

void add_moe_layers(Contest& contest, Format format) {
  const auto add = [&](const std::string& name, int pes, TokensOn tokens_on, const Placement& placement) {
    contest.add(name, pes, [&](const Team& world) { return cold_moe_layers(world, format, tokens_on, placement, 1); });
  };
  add(kOnePe, 1, TokensOn::kFirstPe, {});
  add("sliced, same tokens", 2, TokensOn::kEveryPe, Placement::sliced());
  add("sliced, tokens on PE 0", 2, TokensOn::kFirstPe, Placement::sliced());
  add("whole experts, same tokens", 2, TokensOn::kEveryPe, {});
}

void add_linear_layers(Contest& contest, Format format) {
  const auto add = [&](const std::string& name, int pes, TokensOn tokens_on) {
    contest.add(name, pes, [&](const Team& world) {
      return cold_linear_layers(world, format, tokens_on, kLinearSize, kLinearBytes);
    });
  };
  add(kOnePe, 1, TokensOn::kFirstPe);
  add("sliced, same tokens", 2, TokensOn::kEveryPe);
  add("sliced, tokens on PE 0", 2, TokensOn::kFirstPe);
}

/// With KV heads that go whole to the PEs, and with one that they share.
void compare_attention(const Cases& cases, const CorePair& cores, const std::string& isa) {
  for (const AttentionShape& shape : {kAttentionShapes[0], kAttentionShapes[3]}) {
    Contest contest("attention on 8192, " + std::string(shape.name), cores, isa);
    for (const int pes : {1, 2})
      contest.add(pes == 1 ? kOnePe : "sliced", pes,
                  [&](const Team& world) { return cold_attention(world, shape, 8192); });
    for (const int64_t tokens : cases.tokens) contest.run(std::min(tokens, ColdCaches::kMostQueries));
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return guarded([&] {
    const Cases cases({argv + 1, argv + argc});
    const CorePair cores = first_two_cores();
    const std::string isa = symfuse::machine_info().isa;
    for (const std::string& name : cases.operators) {
      if (name == "attention") {
        compare_attention(cases, cores, isa);
        continue;
      }
      const bool is_moe = name == "moe";
      for (const Format format : cases.formats) {
        Contest contest((is_moe ? "MoE, " : "Linear 4096 x 4096, ") + name_of(format), cores, isa);
        (is_moe ? add_moe_layers : add_linear_layers)(contest, format);
        for (const int64_t tokens : cases.tokens) contest.run(tokens);
      }
    }
  });
}
