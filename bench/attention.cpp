// Attention beside ggml's operator, the cores' peak and the memory's bandwidth.
//
//     bench_attention [SHAPE...] [TYPE...] [QUERIES...] [at128] [at8192] [at131072] [sparse] [alone]
//
// Of a kind that no word names, all the usual cases run. With `alone`, ggml is left out.

#include <algorithm>
#include <cmath>
#include <random>
#include <stdexcept>

#include "bandwidth.h"
#include "ggml_attention.h"
#include "peak.h"

namespace bench {
namespace {

using symfuse::KvType;
using symfuse::Team;

constexpr int64_t kUsualContext = 8192;

/// What the command line asks for.
struct Cases {
  explicit Cases(std::span<char* const> words) {
    for (const std::string word : words) {
      if (const auto* shape = std::ranges::find(kAttentionShapes, word, &AttentionShape::word);
          shape != std::end(kAttentionShapes)) {
        shapes.push_back(*shape);
      } else if (word == "sparse" || word == "alone") {
        (word == "sparse" ? is_sparse : is_alone) = true;
      } else if (word.starts_with("at")) {
        contexts.push_back(std::stoi(word.substr(2)));
      } else if (word.find_first_not_of("0123456789") == std::string::npos) {
        queries.push_back(std::clamp<int64_t>(std::stoi(word), 1, ColdCaches::kMostQueries));
      } else {
        types.push_back(symfuse::kv_type_named(word));
      }
    }
    if (contexts.empty() && !is_sparse) contexts = {kUsualContext, 131072, 128};
    if (shapes.empty()) shapes.assign(std::begin(kAttentionShapes), std::end(kAttentionShapes));
    if (types.empty()) types = {KvType::kF16, KvType::kQ8_0};
    if (queries.empty()) queries = {512, 4, 1};
    is_sparse = is_sparse || words.empty();
  }

  std::vector<AttentionShape> shapes;
  std::vector<KvType> types;
  std::vector<int64_t> queries;
  std::vector<int64_t> contexts;
  bool is_sparse = false;
  bool is_alone = false;
};

/// Calls that together have about `gigaflop`, or one.
Contender sample_of(const std::string& name, double gigaflop, double each, const std::function<void()>& call) {
  const int calls = std::clamp(static_cast<int>(gigaflop / each), 1, 500);
  return {name, [=] {
            for (int i = 0; i < calls; ++i) call();
            return calls * each;
          }};
}

/// ggml rounds its queries to the cache's type, and may sum in fp16.
void require_agreement(const std::string& name, const symfuse::TensorView& ours, std::span<const float> theirs,
                       int64_t kv_heads) {
  const int64_t runs = ours.size(0) * kv_heads;
  const int64_t length = std::ssize(theirs) / runs;
  double errors = 0;
  double squares = 0;
  for (int64_t i = 0; i < std::ssize(theirs); ++i) {
    const float own = static_cast<const float*>(ours.data())[i / length * ours.stride(0) / kv_heads + i % length];
    errors += std::pow(own - theirs[i], 2);
    squares += own * own;
  }
  if (!(errors < 0.01 * squares)) throw std::runtime_error(name + ": ggml's result is not ours");
}

void measure_context(const Team& world, const Cases& cases, const AttentionShape& shape, KvType type, int64_t context) {
  ColdCaches caches(world, shape, type, context);
  std::optional<GgmlAttention> ggml;
  if (!cases.is_alone && context <= kUsualContext) ggml.emplace(world, shape, type, context, caches);
  for (int64_t queries : cases.queries) {
    // A very long context takes fewer, to keep a call near a second.
    while (queries > context || (context > kUsualContext && shape.gigaflop(queries, context) > 600)) queries /= 2;
    const double gigaflop = shape.gigaflop(queries, context);
    const std::string name = std::string(shape.name) + ", " + std::string(name_of(type)) + ", " +
                             std::to_string(queries) + " on " + std::to_string(context);
    Case contest{name, "GFLOP/s", sample_of("symfuse", 4, gigaflop, [&] { caches.attend(queries, context); }), {}};
    if (context >= kUsualContext) contest.comparisons.push_back(peak_rate(world, symfuse::DType::kFloat32));
    if (context >= kUsualContext && queries == 1) {
      constexpr int64_t kBytes = int64_t{64} << 20;
      contest.comparisons.push_back(
          streaming_reads(world, kBytes, gigaflop * kBytes / static_cast<double>(shape.bytes(type) * context)));
    }
    if (ggml) {
      // ggml computes each head by itself, so a long call is timed on a few: all would take it up to a minute.
      const int64_t group = gigaflop > 20 ? std::max<int64_t>(1, 2 / shape.kv_heads) : shape.heads / shape.kv_heads;
      const auto call = ggml->plan(queries, group);
      require_agreement(name, caches.attend(queries, context), call(), shape.kv_heads);
      const double share = static_cast<double>(group * shape.kv_heads) / static_cast<double>(shape.heads);
      contest.comparisons.push_back({sample_of("ggml", 1, gigaflop * share, [=] { call(); })});
    }
    measure(world, contest);
  }
}

/// An indexer keeps 2048 of 32768 positions for each query. The ceiling is a context that has only so many.
void measure_sparse(const Team& world, const Cases& cases, const AttentionShape& shape, KvType type) {
  constexpr int64_t kContext = 32768;
  constexpr int64_t kKept = 2048;
  ColdCaches caches(world, shape, type, kContext);
  ColdCaches short_caches(world, shape, type, kKept);
  for (const int64_t queries : cases.queries) {
    std::vector<std::uint8_t> mask(queries * kContext);
    std::mt19937_64 random(1);
    for (auto row = mask.begin(); row != mask.end(); row += kContext) {
      std::fill_n(row, kKept, 1);
      std::shuffle(row, row + kContext, random);
    }
    const double gigaflop = static_cast<double>(queries) * shape.gigaflop(1, kKept);
    const auto sparse = [&] {
      caches.attend(queries, kContext, {.causal = false, .mask = {mask.data(), {queries, kContext}}});
    };
    const auto dense = [&] { short_caches.attend(queries, kKept, {.causal = false}); };
    measure(world, {std::string(shape.name) + ", " + std::string(name_of(type)) + ", " + std::to_string(queries) +
                        " on 2048 of 32768",
                    "GFLOP/s",
                    sample_of("symfuse", 4, gigaflop, sparse),
                    {{sample_of("symfuse on 2048", 4, gigaflop, dense)}}});
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return guarded([&] {
    const Cases cases({argv + 1, argv + argc});
    const symfuse::Team world = symfuse::init();
    configure_ggml(world);
    for (const AttentionShape& shape : cases.shapes) {
      for (const symfuse::KvType type : cases.types) {
        for (const int64_t context : cases.contexts) measure_context(world, cases, shape, type, context);
        if (cases.is_sparse && shape.is_latent()) measure_sparse(world, cases, shape, type);
      }
    }
  });
}
