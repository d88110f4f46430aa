// One MoE layer in each weight format, beside ggml, kt-kernel, our own int8 and bf16, and the memory's bandwidth.
//
//     bench_formats [FORMAT...] [TOKENS...] [ggml] [quantized | float | unpack]
//
// `ggml` leaves the other peers out. The last word is for the activations, or asks for unpacking instead. Of a kind
// that no word names, all the usual cases run.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <optional>
#include <stdexcept>

#include "bandwidth.h"
#include "ggml_layer.h"
#include "ggml_support.h"
#include "kt_layer.h"
#include "quantized_experts.h"

namespace bench {
namespace {

using symfuse::DType;
using symfuse::MoeLayer;
using symfuse::Team;

/// With quantized activations the tokens are fp32, as llama.cpp's are. Otherwise they are bf16, as Transformers' are.
constexpr MoeShape kBf16Tokens = kManyExperts;
constexpr MoeShape kFp32Tokens{kManyExperts.experts, kManyExperts.hidden, kManyExperts.intermediate, kManyExperts.slots,
                               DType::kFloat32};
/// From here on the time is that of the arithmetic.
constexpr int64_t kManyTokens = 128;

bool is_gguf(const std::string& word) {
  return std::ranges::any_of(symfuse::weight_formats(), [&](const symfuse::FormatInfo& format) {
    return format.name == word && (format.block_inputs > 1 || format.block_bytes == 1);
  });
}

/// What the command line asks for.
class Selection {
 public:
  explicit Selection(std::span<char* const> words) {
    for (const std::string word : words) {
      if (word == "quantized" || word == "float" || word == "unpack") {
        activations_ = word;
      } else if (word == "ggml") {
        has_all_peers_ = false;
      } else if (is_gguf(word) || word == "fp8" || word == "int4" || word == "bf16") {
        formats_.push_back(word);
      } else if (word.find_first_not_of("0123456789") == std::string::npos &&
                 std::strtol(word.c_str(), nullptr, 10) > 0) {
        tokens_.push_back(std::stoi(word));
      } else {
        throw std::invalid_argument(
            word +
            " is none of: a quantized GGUF type, fp8, int4, bf16, a number of tokens, ggml, quantized, float, unpack");
      }
    }
  }

  bool has_activations(const std::string& kind) const { return activations_.empty() || activations_ == kind; }
  bool has_all_peers() const { return has_all_peers_; }
  bool unpacks() const { return activations_ == "unpack"; }
  bool has_format(const std::string& name) const { return formats_.empty() || std::ranges::count(formats_, name) > 0; }
  std::vector<std::string> formats(const std::vector<std::string>& usual) const {
    return formats_.empty() ? usual : formats_;
  }
  std::vector<int64_t> tokens(const std::vector<int64_t>& usual) const { return tokens_.empty() ? usual : tokens_; }

 private:
  std::string activations_;
  bool has_all_peers_ = true;
  std::vector<std::string> formats_;
  std::vector<int64_t> tokens_;
};

/// The batch of a case, and its contenders.
class Contest {
 public:
  Contest(const Team& world, const MoeShape& shape, int64_t tokens, int64_t bytes_per_expert)
      : world_(world),
        batch_(world, shape, tokens),
        bytes_per_call_(batch_.active_experts()[0] * bytes_per_expert),
        calls_(tokens >= kManyTokens
                   ? 1
                   : static_cast<int>(kSampleWeights / shape.weights_per_expert() / batch_.active_experts()[0]) + 1) {}

  const Batch& batch() const { return batch_; }
  int calls() const { return calls_; }

  Contender contender(const std::string& name, const std::function<void(const Batch&)>& call) const {
    return with_new_routes(name, batch_, calls_, call);
  }

  Contender contender(const std::string& name, MoeLayer& layer) const {
    return contender(name, [&layer](const Batch& batch) { batch.forward(layer); });
  }

  /// The time to read the checkpoint's bytes, which bounds that of one token.
  Peers reading() const { return streaming_reads(world_, calls_ * bytes_per_call_, calls_); }

  void run(const std::string& weights, MoeLayer& layer, const std::vector<Peers>& comparisons) const {
    const int64_t tokens = batch_.x().size(0);
    measure(world_, {"MoE, " + weights + ", " + std::to_string(tokens) + (tokens == 1 ? " token" : " tokens"), "us",
                     contender("symfuse", layer), comparisons});
  }

 private:
  static constexpr int64_t kSampleWeights = int64_t{2} << 30;  // So long that waking the threads does not show.

  Team world_;
  Batch batch_;
  int64_t bytes_per_call_;
  int calls_;
};

/// Each side rounds the activations twice, to 8 bits, in its own blocks. That leaves a difference of 1 to 2%.
void require_close(const std::string& name, const Batch& ours, std::span<const float> theirs) {
  double difference = 0;
  double norm = 0;
  for (std::size_t i = 0; i < theirs.size(); ++i) {
    difference += std::pow(static_cast<const float*>(ours.out().data())[i] - theirs[i], 2);
    norm += std::pow(theirs[i], 2);
  }
  const double error = std::sqrt(difference / norm);
  if (!(error < 0.04)) throw std::runtime_error(name + " differs from our result by " + std::to_string(error));
}

class Suite {
 public:
  Suite(Team world, Selection selection) : world_(std::move(world)), selection_(std::move(selection)) {}

  void run() {
    for (const std::string& format : selection_.formats({"q8_0", "q4_0", "q4_k", "q6_k", "mxfp4"})) {
      if (is_gguf(format) && selection_.has_activations("quantized")) quantized_activations(format);
      if (is_gguf(format) && selection_.unpacks()) unpacking(format);
    }
    if (!selection_.has_activations("float")) return;
    if (selection_.has_format("fp8")) float_activations("fp8 in 128 x 128 blocks", fp8_experts(kBf16Tokens));
    if (selection_.has_format("mxfp4")) float_activations("mxfp4", gguf_experts(kBf16Tokens, "mxfp4"));
    if (selection_.has_format("int4")) {
      float_activations("int4 in groups of 32", int4_experts(kBf16Tokens, 32));
      float_activations("int4 in groups of 128", int4_experts(kBf16Tokens, 128));
    }
    if (selection_.has_format("bf16")) bf16();
  }

 private:
  void quantized_activations(const std::string& format) {
    const Experts experts = gguf_experts(kFp32Tokens, format);
    MoeLayer layer = make_layer(world_, kFp32Tokens, experts, true);
    const std::vector<GgmlLayer> ggml = GgmlLayer::all_ways(world_, kFp32Tokens, experts);
    const std::vector<int64_t> batches = selection_.tokens({1, 8, 32, 512});
    std::optional<KtLayer> kt;
    if (const int64_t most = std::ranges::max(batches);
        selection_.has_all_peers() && most >= KtLayer::kFewestTokens && KtLayer::can_run(world_, format)) {
      kt.emplace(world_, kFp32Tokens, experts, most);
    }
    for (const int64_t tokens : batches) {
      const Contest contest(world_, kFp32Tokens, tokens, experts.bytes_each);
      contest.batch().forward(layer);
      std::vector<Peers> comparisons(1);
      for (const GgmlLayer& way : ggml) {
        const auto call = way.plan(contest.batch());
        require_close(way.name() + " in " + format, contest.batch(), call(contest.batch()));
        comparisons[0].push_back(contest.contender(way.name(), call));
      }
      if (kt && tokens >= KtLayer::kFewestTokens) {
        require_close("kt-kernel in " + format, contest.batch(), kt->start_batch(contest.batch()));
        comparisons.push_back({kt->with_new_routes(contest.batch(), contest.calls())});
      }
      if (selection_.has_all_peers() && tokens == 1) comparisons.push_back(contest.reading());
      if (selection_.has_all_peers() && tokens >= kManyTokens) {
        comparisons.push_back({contest.contender("our int8", plain_layer(kFp32Tokens, DType::kInt8))});
      }
      contest.run(format + ", int8 activations", layer, comparisons);
    }
  }

  /// From memory to memory.
  void unpacking(const std::string& format) {
    const Experts experts = gguf_experts(kFp32Tokens, format);
    const symfuse::ConstTensorView& blocks = experts.weights.gate_up.data;
    const symfuse::GroupedMatmul packed(world_, experts.weights.gate_up, {.quantize_activations = true});
    const int64_t bytes = blocks.size(0) * blocks.stride(0);
    const Buffer out(bytes);
    const auto unpack = [&] {
      for (int64_t expert = 0; expert < blocks.size(0); ++expert)
        packed.unpack({out.data<std::uint8_t>() + expert * blocks.stride(0), {blocks.size(1), blocks.size(2)}}, expert);
      return 1e-9 * static_cast<double>(bytes);
    };
    const auto copy = [&] {
      std::memcpy(out.data(), blocks.data(), bytes);
      return 1e-9 * static_cast<double>(bytes);
    };
    measure(world_, {"unpacking " + format, "GB/s", {"symfuse", unpack}, {{{"one thread's memcpy", copy}}}});
  }

  void float_activations(const std::string& name, const Experts& experts) {
    MoeLayer layer = make_layer(world_, kBf16Tokens, experts);
    for (const int64_t tokens : selection_.tokens({1, 512})) {
      const Contest contest(world_, kBf16Tokens, tokens, experts.bytes_each);
      std::vector<Peers> comparisons{{contest.contender("our bf16", plain_layer(kBf16Tokens, DType::kBFloat16))}};
      if (tokens == 1) comparisons.push_back(contest.reading());
      contest.run(name + ", bf16 activations", layer, comparisons);
    }
  }

  void bf16() {
    for (const int64_t tokens : selection_.tokens({512})) {
      const Contest contest(world_, kBf16Tokens, tokens, 2 * kBf16Tokens.weights_per_expert());
      contest.run("bf16", plain_layer(kBf16Tokens, DType::kBFloat16),
                  {{contest.contender("our int8", plain_layer(kBf16Tokens, DType::kInt8))}});
    }
  }

  /// Made when it is first needed.
  MoeLayer& plain_layer(const MoeShape& shape, DType weights) {
    const std::pair key(shape.dtype, weights);
    if (!plain_layers_.contains(key)) {
      plain_layers_.emplace(key, make_layer(world_, shape, plain_experts(world_, shape, weights)));
    }
    return plain_layers_.at(key);
  }

  Team world_;
  Selection selection_;
  std::map<std::pair<DType, DType>, MoeLayer> plain_layers_;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return guarded([&] {
    const Selection selection({argv + 1, argv + argc});
    const Team world = symfuse::init();
    if (world.size() != 1) throw std::invalid_argument("ggml is one process, so this runs on one PE");
    configure_ggml(world);
    Suite(world, selection).run();
    world.close();
  });
}
